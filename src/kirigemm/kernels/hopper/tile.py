"""What is fixed when a kernel is compiled, and everything that follows from it: threads, registers, shared memory."""

import functools
from dataclasses import dataclass

from kirigemm.kernels.sparsify import layout

SLAB_ROWS = layout.BLOCK_ROWS  # the rows of A in one wgmma
BLOCK_K = 64  # 128 bytes of a row, the width of the swizzle
COMPRESSED_ROW_BYTES = 512  # the longest row of 16-bit elements that a TMA box can have
MAX_STAGES = 32  # one warp initialises the barriers
BARRIER_BYTES = 1024  # keeps what follows aligned for the swizzle

# Shared memory of one CTA, by how many share the SM. The driver keeps 1 KiB for each.
SMEM_LIMIT_BYTES = {1: 227 * 1024, 2: 113 * 1024}


@dataclass(frozen=True)
class Tile:
    """`rows` of wgmma's A operand by `columns` of its B. A sparse kernel has the weight as A."""

    rows: int
    columns: int
    sparse: bool

    def __str__(self) -> str:
        return f"{'sparse' if self.sparse else 'dense'} {self.rows}x{self.columns}"

    @functools.cached_property
    def slabs(self) -> int:
        """For each consumer warpgroup."""
        return 2 if self.rows == 256 else 1

    @functools.cached_property
    def warpgroups(self) -> int:
        return self.rows // SLAB_ROWS // self.slabs

    @functools.cached_property
    def accumulators(self) -> int:
        """Registers of each consumer thread."""
        return self.slabs * self.columns // 2

    @functools.cached_property
    def defers_stores(self) -> bool:
        """Whether there are registers to hold a finished tile, at 16 bits, while the next one is multiplied."""
        return self.accumulators <= (64 if self.warpgroups == 3 else 128)

    @functools.cached_property
    def register_split(self) -> tuple[int, int]:
        """Registers for a producer thread and a consumer thread; zeros if an even share is enough."""
        if self.warpgroups == 2 and self.accumulators >= 80:
            return (40, 232)
        return (40, 152) if self.warpgroups == 3 and self.accumulators >= 64 else (0, 0)

    @functools.cached_property
    def threads(self) -> int:
        # There are two producer warps, but only a whole warpgroup can give its registers away.
        return 128 * self.warpgroups + (128 if any(self.register_split) else 64)

    @functools.cached_property
    def max_ctas_per_sm(self) -> int:
        fits = self.max_stages(2) >= 3 and self.epilogue_smem_bytes <= SMEM_LIMIT_BYTES[2]
        return 2 if fits and self.warpgroups <= 2 and self.warpgroups * self.accumulators <= 64 else 1

    @functools.cached_property
    def slab_bytes(self) -> int:
        return 4608 if self.sparse else SLAB_ROWS * BLOCK_K * 2

    @functools.cached_property
    def a_bytes(self) -> int:
        """For one block of k, as is `b_bytes`."""
        return self.rows // SLAB_ROWS * self.slab_bytes

    @functools.cached_property
    def b_bytes(self) -> int:
        return self.columns * BLOCK_K * 2

    @functools.cached_property
    def blocks(self) -> int:
        """Blocks of k in a stage. A small block is multiplied in less time than its barriers take."""
        limit_kib = 34 if self.sparse and self.columns >= 64 else 16
        return 2 if self.a_bytes + self.b_bytes <= limit_kib * 1024 else 1

    @functools.cached_property
    def stage_bytes(self) -> int:
        return -(-self.blocks * (self.a_bytes + self.b_bytes) // 1024) * 1024

    @functools.cached_property
    def round_columns(self) -> int:
        """Columns of a slab that one TMA store takes."""
        widths = (64, 32, 16, 8) if self.accumulators >= 128 and self._spare_bytes >= 16384 else (32, 16, 8)
        return next(width for width in widths if self.columns % width == 0)

    @functools.cached_property
    def rounds(self) -> int:
        """TMA stores of each warpgroup, for a tile."""
        return self.slabs * self.columns // self.round_columns

    @functools.cached_property
    def buffer_bytes(self) -> int:
        return SLAB_ROWS * self.round_columns * 2

    @functools.cached_property
    def buffers(self) -> int:
        """Output buffers of each warpgroup. Large tiles get what the stages leave over."""
        room_bytes = self._spare_bytes if self.accumulators > 64 else 8192
        return min(room_bytes // self.buffer_bytes, self.rounds)

    @functools.cached_property
    def _spare_bytes(self) -> int:
        """For each warpgroup, at least 8 KiB."""
        least = 8192 * self.warpgroups
        return (least + (SMEM_LIMIT_BYTES[1] - BARRIER_BYTES - least) % self.stage_bytes) // self.warpgroups

    @functools.cached_property
    def ring_offset_bytes(self) -> int:
        return BARRIER_BYTES + self.warpgroups * self.buffers * self.buffer_bytes

    @functools.cached_property
    def partial_pitches(self) -> tuple[int, int]:
        """Floats in a line of split-K's partial tile, along A and along B, padded so that no banks conflict."""
        return (self.rows + 4, self.columns + 8)

    @functools.cached_property
    def epilogue_smem_bytes(self) -> int:
        """The last tile's output passes through the ring, and split-K's partial tile through the buffers too."""
        along_a, along_b = self.partial_pitches
        partial_bytes = 4 * max(along_a * self.columns, along_b * self.rows)
        return max(self.ring_offset_bytes + 2 * self.rows * self.columns, BARRIER_BYTES + partial_bytes)

    def max_stages(self, ctas_per_sm: int) -> int:
        return min((SMEM_LIMIT_BYTES[ctas_per_sm] - self.ring_offset_bytes) // self.stage_bytes, MAX_STAGES)


# Columns by rows. Each menu has at most 24 tiles, which bounds the kernels that one weight can ever need.
_DENSE = {
    64: (8, 16, 32, 48, 64, 80, 96, 112, 128),
    128: (16, 48, 80, 96, 112, 128, 160, 192, 224, 256),
    192: (128, 176),
    256: (16, 96, 160),
}
_SPARSE = {
    64: (8, 16, 32, 48, 64, 96, 128),
    128: (8, 48, 64, 96, 128, 224, 256),
    192: (16, 64, 96, 128, 192),
    256: (16, 32, 96, 128, 192),
}


@functools.cache
def menu(sparse: bool) -> dict[tuple[int, int], Tile]:
    """Every kernel, by its rows and columns."""
    sizes = _SPARSE if sparse else _DENSE
    return {(rows, columns): Tile(rows, columns, sparse) for rows in sizes for columns in sizes[rows]}
