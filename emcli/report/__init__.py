"""Output: the text report, plots and CSV."""
