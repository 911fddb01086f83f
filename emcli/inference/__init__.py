"""Post-estimation inference: diagnostics, standard errors, intervals and tests."""
