"""The EM algorithm: the mixture model, E-step, iteration, acceleration and stopping rules."""
