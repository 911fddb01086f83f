"""Univariate families. Several columns are independent within a component."""
