"""The multivariate normal and t distributions, and their covariance structures."""
