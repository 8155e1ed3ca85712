"""The copies that bring inputs into the form that a family reads, and their time."""

from typing import Any

from kirigemm.hardware import Gpu
from kirigemm.kernels.gemm import ALIGNMENT_BYTES
from kirigemm.problem import Kind


class Staging:
    """For contiguous operands in the layout of `kind`. The sizes are all integers, or all arrays."""

    def __init__(self, kind: Kind, layout_read: str, gpu: Gpu) -> None:
        self._kind, self._read = kind, kind._replace(layout=layout_read)
        self._launch_us = gpu.tiled.launch_us
        self._bytes_per_us = gpu.dram_gb_per_s * 1e3 * gpu.tiled.dram_share
        # Nothing is copied if k is a multiple of this. No k is, unless both inputs lie along it and are read so.
        self.plain_k = ALIGNMENT_BYTES * 8 // kind.x.bits if kind.layout == layout_read == "nt" else 2**31

    def copies_us(self, m: Any, n: Any, k: Any, batch: Any) -> tuple[Any, Any]:
        """Of x and of w; 0 for one that is read where it lies."""
        kind, read, is_work = self._kind, self._read, (m > 0) & (n > 0) & (k > 0) & (batch > 0)
        x_us = self._copy_us(m, k, batch, kind.x.bits, kind.x_is_k_major, read.x_is_k_major)
        w_us = self._copy_us(n, k, batch, kind.w.bits, kind.w_is_k_major, read.w_is_k_major)
        return is_work * x_us, is_work * (not kind.sparse) * w_us

    def _copy_us(self, rows: Any, k: Any, batch: Any, bits: int, is_k_major: bool, read_k_major: bool) -> Any:
        length, lines = (k, rows) if read_k_major else (rows, k)
        turned = (is_k_major != read_k_major) & (rows > 1) & (k > 1)
        misaligned = (length * bits % (8 * ALIGNMENT_BYTES) > 0) & ((lines > 1) | (batch > 1))
        return (turned | misaligned) * (self._launch_us + 2 * bits / 8 * batch * rows * k / self._bytes_per_us)
