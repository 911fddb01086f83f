"""Selection of the columns to fit, and inference of their types from all the rows."""
