"""Distributions made of other distributions. Each is written once and serves all of them."""
