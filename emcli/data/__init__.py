"""Schema inference for a table, and the encoding of its rows for the EM engine."""
