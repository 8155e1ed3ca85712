"""Prunes safetensors checkpoints on the disk, for `kirigemm prune`. It needs neither torch nor a GPU."""
