"""Plots of a fit, for the terminal and for matplotlib."""
