"""The latency model: a family's counts of work, priced at a GPU's rates."""
