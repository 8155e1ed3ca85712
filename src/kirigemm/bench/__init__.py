"""Timing on a real card: comparisons with other libraries, sweeps of the menu, and the model's fit. Needs torch."""
