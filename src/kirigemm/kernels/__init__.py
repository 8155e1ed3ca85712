"""Kernel families: one folder each, with its menu, derived facts and work counts beside its device code."""
