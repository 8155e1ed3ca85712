"""Declares the shared memory and the registers that a tile needs on its way out, and describes the output."""

import math
from functools import cached_property
from typing import Any, NamedTuple

from kirigemm.kernels.gemm import ALIGNMENT_BYTES, Gemm, Slot
from kirigemm.kernels.hopper import maps
from kirigemm.kernels.hopper.mainloop import Format
from kirigemm.kernels.hopper.mainloop.format import Pair
from kirigemm.kernels.hopper.tile import SLAB_ROWS, SMEM_LIMIT_BYTES
from kirigemm.launch import TensorMap
from kirigemm.problem import MAX_SIZE

MAX_BUFFERS = 11  # each has a pair of barriers, as has a lent stage

_MAX_STRIDE_BYTES = 2**40 - 16
_LEAST_BUFFER_ROOM_BYTES = 8192  # of a warpgroup


class Output(NamedTuple):
    """Describes the output as lines of elements. Inner runs along a line, and outer across lines."""

    size_inner: int
    size_outer: int
    stride_inner: int
    stride_outer: int
    a_is_inner: bool
    aligned: bool  # every line is a whole number of aligned 16-byte pieces
    strides_bytes: tuple[int, int]  # from line to line, and from depth to depth
    depths: maps.Depths

    @classmethod
    def of(cls, gemm: Gemm, swap: bool) -> "Output":
        m, n, view = gemm.problem.m, gemm.problem.n // (2 if gemm.epilogue.gate else 1), gemm.out
        (m_stride, n_stride), element_bytes = view.strides, view.dtype.size_bytes
        n_is_inner = m == 1 or gemm.problem.kind.grouped or (m_stride != 1 if n == 1 else n_stride <= m_stride)
        length, lines, inner, outer = (n, m, n_stride, m_stride) if n_is_inner else (m, n, m_stride, n_stride)
        depths, line_bytes = maps.depths_of(gemm, view, 0), length * element_bytes
        stride_bytes = outer * element_bytes or line_bytes
        strides_bytes = (stride_bytes, depths.stride * element_bytes or stride_bytes)
        whole_pieces = view.aligned and inner == 1 and math.gcd(line_bytes, *strides_bytes) % ALIGNMENT_BYTES == 0
        aligned = whole_pieces and max(strides_bytes) <= _MAX_STRIDE_BYTES and depths.size <= MAX_SIZE
        return cls(length, lines, inner, outer, n_is_inner == swap, aligned, strides_bytes, depths)


class Store:
    """Elements of 16 bits leave through buffers in rounds, each a slab by some columns. Others leave from registers."""

    def __init__(self, format: Format, offset_bytes: int) -> None:
        """The buffers start at `offset_bytes`, and the stages follow them."""
        self._format, self._tile, self.offset_bytes = format, format.tile, offset_bytes
        self.buffered = format.kind.out.bits == 16  # `stmatrix` moves no other size

    @cached_property
    def deferred(self) -> bool:
        """Says whether there are registers to hold a finished tile, at 16 bits, while the next one is multiplied."""
        most = {3: 96, 4: 64}.get(self._tile.consumer_warpgroups, 192)
        held = self._tile.accumulators // 2  # a gate halves it, but needs the rest to work in
        return self.buffered and self._format.registers + held <= most

    @cached_property
    def round_columns(self) -> int:
        widths = (64, 32, 16, 8) if self._tile.accumulators >= 128 and self._spare_bytes >= 16384 else (32, 16, 8)
        return next(width for width in widths if self._tile.columns % width == 0)

    @cached_property
    def rounds(self) -> int:
        """Counts a warpgroup's TMA stores for one tile."""
        return self._tile.out_slabs * self._tile.columns // self.round_columns

    @cached_property
    def buffer_bytes(self) -> int:
        return SLAB_ROWS * self.round_columns * 2 * self.buffered

    @cached_property
    def buffers(self) -> int:
        """Counts a warpgroup's buffers. Large tiles get what the stages leave over."""
        room_bytes = self._spare_bytes if self._tile.accumulators > 64 else _LEAST_BUFFER_ROOM_BYTES
        return min(room_bytes // self.buffer_bytes, self.rounds, MAX_BUFFERS - 1) if self.buffered else 1

    @cached_property
    def lent_rounds(self) -> int:
        """Counts the rounds that leave through a stage, where they would otherwise wait for a buffer."""
        if self.deferred or not self.buffered or self._tile.warpgroups_k > 1:
            return 0
        return min(self.rounds - self.buffers, self._format.stage_bytes // (self._tile.warpgroups * self.buffer_bytes))

    @cached_property
    def end_bytes(self) -> int:
        return self.offset_bytes + self._tile.warpgroups * self.buffers * self.buffer_bytes

    @property
    def last_tile_bytes(self) -> int:
        """Gives what the last tile takes of the stages, through which it leaves."""
        return 2 * max(self._last_pitches.a * self._tile.columns, self._last_pitches.b * self._tile.out_rows)

    @property
    def constants(self) -> dict[str, int]:
        return {
            "GATED": self._tile.gate is not None,
            "OUT_ROWS": self._tile.out_rows,
            "OUT_SLABS": self._tile.out_slabs,
            "BUFFERED": self.buffered,
            "DEFER_STORES": self.deferred,
            "BUFFERS_OFFSET": self.offset_bytes,
            "ROUND": self.round_columns,
            "BUFFERS": self.buffers,
            "LENT_ROUNDS": self.lent_rounds,
            "BUFFER_BYTES": self.buffer_bytes,
            "LAST_PITCH_A": self._last_pitches.a,
            "LAST_PITCH_B": self._last_pitches.b,
        }

    @cached_property
    def counts(self) -> dict[str, Any]:
        """Counts a tile's stores, as fields of `Counts`."""
        if not self.buffered:
            return {}
        tile = self._tile
        abreast = tile.swap and tile.out_slabs == 1 and self.round_columns <= 32  # L2 joins the warpgroups' boxes
        return {
            "deferred_rounds" if self.deferred else "prompt_rounds": self.rounds,
            "buffer_waits": self.rounds - self.buffers - self.lent_rounds,
            "turns_output": not tile.swap,
            "out_run_bytes": 2 * (tile.out_rows if abreast else SLAB_ROWS),
        }

    def map(self, out: Output, size_outer: int) -> TensorMap | None:
        """Describes so many of the output's lines to TMA, if it can store them."""
        if not (out.aligned and self.buffered):
            return None
        length, lines = (SLAB_ROWS, self.round_columns) if out.a_is_inner else (self.round_columns, SLAB_ROWS)
        box, swizzle_bytes = (length, lines, 1), maps.swizzle_bytes(2 * length)
        if not self._tile.kind.grouped:
            sizes = (out.size_inner, size_outer, out.depths.size)
            return TensorMap(Slot.OUT, 2, sizes, out.strides_bytes, box, swizzle_bytes)
        # `send` says how this map stops a store at a group's end.
        (pitch_bytes, _), sizes = out.strides_bytes, (out.size_inner, lines, size_outer + 1)
        above = -lines * pitch_bytes % 2**64
        return TensorMap(Slot.OUT, 2, sizes, (pitch_bytes, pitch_bytes), box, swizzle_bytes, offset_bytes=above)

    @property
    def _last_pitches(self) -> Pair:
        """Gives the elements in the last tile's lines along A and along B, padded so that no banks conflict."""
        return Pair(self._tile.out_rows | 8, self._tile.columns | 8)

    @cached_property
    def _spare_bytes(self) -> int:
        """Gives each warpgroup's share of what a whole number of stages leaves over."""
        least = _LEAST_BUFFER_ROOM_BYTES * self._tile.warpgroups
        left = (SMEM_LIMIT_BYTES[1] - self.offset_bytes - least) % self._format.stage_bytes
        return (least + left) // self._tile.warpgroups
