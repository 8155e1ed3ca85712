"""Timing on a real card: against other libraries, over every config, and the fit of the model."""
