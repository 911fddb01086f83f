"""The command line. Heavy imports are deferred until a command runs."""
