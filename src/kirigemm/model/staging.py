"""The copies that bring inputs into the form that a family reads, and their time."""

from typing import Any

from kirigemm.hardware import Gpu
from kirigemm.kernels.gemm import ALIGNMENT_BYTES
from kirigemm.problem import Kind

# As the copy kernel was timed on an H200
_COPY_SHARE = 0.9  # of the rate at which a product streams from DRAM
_TRANSPOSE_COST = 0.28  # more


def copy_us(size_bytes: Any, gpu: Gpu) -> Any:
    """One launch that reads and writes so many bytes."""
    c = gpu.tiled
    return c.launch_us + c.load_latency_us + 2 * size_bytes / (gpu.dram_gb_per_s * 1e3 * c.dram_share * _COPY_SHARE)


class Staging:
    """For contiguous operands in the layout of `kind`. The sizes are all integers, or all arrays."""

    def __init__(self, kind: Kind, layout_read: str, gpu: Gpu) -> None:
        self._kind, self._read, self._gpu = kind, kind._replace(layout=layout_read), gpu
        # Nothing is copied if k is a multiple of this. No k is, unless both inputs lie along it and are read so.
        self.plain_k = ALIGNMENT_BYTES * 8 // kind.x.bits if kind.layout == layout_read == "nt" else 2**31

    def time_us(self, m: Any, n: Any, k: Any, batch: Any) -> Any:
        size_bytes = sum(self.copied_bytes(m, n, k, batch).values())
        return (size_bytes > 0) * copy_us(size_bytes, self._gpu)

    def copied_bytes(self, m: Any, n: Any, k: Any, batch: Any) -> dict[str, Any]:
        """Of x and of w, with more for a transpose; 0 for one that is read where it lies."""
        kind, read = self._kind, self._read
        x_bytes = _copied_bytes(m, k, batch, kind.x.size_bytes, kind.x_is_k_major, read.x_is_k_major)
        w_bytes = _copied_bytes(n, k, batch, kind.w.size_bytes, kind.w_is_k_major, read.w_is_k_major)
        return {"x": (n > 0) * x_bytes, "w": (m > 0) * (not kind.sparse) * w_bytes}


def _copied_bytes(rows: Any, k: Any, batch: Any, element_bytes: int, is_k_major: bool, read_k_major: bool) -> Any:
    length, lines = (k, rows) if read_k_major else (rows, k)
    turned = (is_k_major != read_k_major) & (rows > 1) & (k > 1)
    misaligned = (length * element_bytes % ALIGNMENT_BYTES > 0) & ((lines > 1) | (batch > 1))
    return ((turned | misaligned) + _TRANSPOSE_COST * turned) * batch * rows * k * element_bytes
