"""Follows a step's tile of x or w from memory to the multiplies, as Triton 3.6 compiles the way for NVIDIA cards.

The counts are those of the machine code's main loop. A wavefront is one cycle of shared memory, which serves a warp's
access at once only if no two of its lanes want different words of one bank.
"""

from typing import NamedTuple

from kirigemm.kernels.tiled import Multiplier
from kirigemm.kernels.tiled_counts import LINE_BYTES

VECTOR_BYTES = 16

_LANES = 32
_WAVEFRONT_BYTES = 128
_BANK_BYTES = 4
_SECTOR_BYTES = 32
_SWIZZLE_ROWS = 8  # after which a column of a swizzled tile is in the same bank again


class StagedTile(NamedTuple):
    """Describes one step's tile of x or w."""

    rows: int
    depth: int
    bits: int
    is_k_major: bool
    vector: int  # the neighbouring elements that a thread loads
    is_turned: bool  # wgmma reads only 16-bit operands across k, so others are stored an element at a time
    is_scattered: bool  # the compiler cannot tell that its rows are neighbours, and lays a warp's lanes along k
    is_pipelined: bool

    @property
    def elements(self) -> int:
        return self.rows * self.depth

    @property
    def size_bytes(self) -> int:
        return self.elements * self.bits // 8

    @property
    def load_bytes(self) -> int:
        """Gives what a thread loads at once. A copy straight into shared memory is no wider than its store."""
        vector = 1 if self.is_turned and self.is_pipelined else self.vector
        return min(max(vector * self.bits // 8, 1), VECTOR_BYTES)

    @property
    def loads(self) -> float:
        """Counts instructions over all the warps, as do `stores`."""
        return self.size_bytes / self.load_bytes / _LANES

    @property
    def stores(self) -> float:
        return 0 if self.is_pipelined else self.elements / _LANES if self.is_turned else self.loads

    @property
    def scattered_lines(self) -> float:
        """Counts the cache lines that the loads look up again and again, because each takes little of one."""
        if self.is_scattered:
            return self.loads * min(self.depth, _LANES)
        return self.loads * (self.vector - 1) if self.is_turned and self.is_pipelined else 0

    @property
    def revisited_bytes(self) -> int:
        """Counts the lines from which scattered loads take an element at a time. Each run straddles one more."""
        return self.is_scattered * (self.size_bytes + self.depth * LINE_BYTES)

    @property
    def conflict_bytes(self) -> float:
        """Counts what writing the tile costs shared memory beyond its size."""
        if self.is_scattered:
            ways = 1.0  # it is stored along k, as its lanes lie
        elif self.is_turned and self.is_pipelined:
            ways = _LANES * self.vector * self.bits / 8 / _SECTOR_BYTES  # such a copy writes sector by sector
        elif self.is_turned:
            ways = max(min(self.rows / self.vector, _LANES) / max(_SWIZZLE_ROWS / self.vector, 1), 1)
        else:
            ways = 1
        return max((self.stores or self.loads) * ways * _WAVEFRONT_BYTES - self.size_bytes, 0)


class Reads(NamedTuple):
    """Counts what the multiplies take to read their operands, over all the warps."""

    instructions: float
    size_bytes: float  # whole wavefronts


def reads(operand: StagedTile, multiplier: Multiplier, elements: int, is_fp8: bool) -> Reads:
    """Counts the reads of so many `elements` for mma.sync. ldmatrix turns only 16-bit ones, and FP8 is widened."""
    size_bytes, widening = elements * operand.bits / 8, is_fp8 * elements / _LANES / 2
    if multiplier == "warpgroup":
        return Reads(0, size_bytes)
    if operand.is_k_major or operand.bits == 16:
        return Reads(size_bytes / (_LANES * VECTOR_BYTES) + widening, size_bytes)
    singles = elements / _LANES
    return Reads(singles * (1.75 if operand.bits == 8 else 1) + widening, singles * _WAVEFRONT_BYTES)


def thread_reads(x: StagedTile, w: StagedTile, warps: int) -> Reads:
    """Counts the reads when each thread multiplies squares of up to 4 by 4. These tiles are not swizzled."""
    threads = warps * _LANES
    outputs = x.rows * w.rows // threads
    side = 4 if outputs >= 16 else 2 if outputs >= 4 else 1
    threads_n = min(w.rows // side, threads)
    lanes_n = min(threads_n, _LANES)
    instructions = wavefronts = 0.0
    for operand, sharers, lanes in ((x, threads // threads_n, _LANES // lanes_n), (w, threads_n, lanes_n)):
        width_bytes = VECTOR_BYTES if operand.is_k_major else min(side * operand.bits // 8, VECTOR_BYTES)
        count = warps * max(operand.rows // sharers, side) * operand.depth * operand.bits / 8 / width_bytes
        apart_bytes = side * operand.bits / 8 * (operand.depth if operand.is_k_major else 1)  # from lane to lane
        instructions += count
        # A wide read takes a phase for each run of lanes. Two merge if their lanes want the same words, as with x.
        phases, bank_share = width_bytes / _BANK_BYTES, min(apart_bytes / _WAVEFRONT_BYTES, 1)
        ways = max(min(lanes, _LANES / phases) * bank_share, 1)
        wavefronts += count * (phases * ways if operand is w else max(lanes * bank_share, phases / 2, 1))
    return Reads(instructions, wavefronts * _WAVEFRONT_BYTES)
