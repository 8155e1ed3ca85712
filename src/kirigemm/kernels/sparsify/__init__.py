"""The 2:4 format, and the kernels that prune, check, compress and expand it."""
