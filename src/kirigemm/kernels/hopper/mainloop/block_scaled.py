"""In the block-scaled format both operands are FP8, and each block's sums are scaled as they are added in fp32."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from kirigemm.arithmetic import ceil_div, round_up
from kirigemm.kernels.counts import Loop
from kirigemm.kernels.gemm import ALIGNMENT_BYTES, MAX_BATCH_DIMS, X_SCALE_COLUMNS, Gemm, Slot
from kirigemm.kernels.hopper.mainloop.format import LINE_BYTES, Menu, Pair, tiles_on
from kirigemm.kernels.hopper.mainloop.quantized import Quantized
from kirigemm.kernels.hopper.maps import Input
from kirigemm.kernels.hopper.tile import SWIZZLE_PERIOD_BYTES, Tile
from kirigemm.kernels.structs import Struct
from kirigemm.launch import Pointer, TensorMap
from kirigemm.problem import Kind

_SWAPPED_MENU: Menu = {
    64: (8, 16, 32, 48, 64, 96, 128),
    128: (8, 16, 32, 48, 64, 80, 96, 112, 128, 160),
    192: (16, 64, 96),
    256: (16, 64, 96, 112),
}
# With the weight on B, a thread has few scales, which leaves time and registers for the largest tiles.
_PLAIN_MENU: Menu = {64: (64, 128), 128: (64, 128, 192), 256: (64, 128)}
_GROUPED_PLAIN_MENU: Menu = {128: (128, 192)}

_X_SCALES = Struct(
    "XScales", row_stride="i64", block_stride="i64", batches=("i64", MAX_BATCH_DIMS), last_row="u32", present="u32"
)
_BOX_ALIGNMENT_BYTES = 128
_SCALE_BYTES = 4
_SCALE_RUN = ALIGNMENT_BYTES // _SCALE_BYTES


class BlockScaled(Quantized):
    name = "block_scaled"
    loop = Loop.SCALING
    gathers = True

    @staticmethod
    def takes(kind: Kind) -> bool:
        return kind.scale is not None and kind.x.bits == 8

    @classmethod
    def tiles(cls, kind: Kind, swap: bool) -> Iterator[Tile]:
        plain = _GROUPED_PLAIN_MENU if kind.grouped else _PLAIN_MENU
        return tiles_on(_SWAPPED_MENU if swap else plain if kind.scale_rows > 1 else {}, kind, swap)

    @property
    def words(self) -> tuple[str, ...]:
        return (*super().words, "swapped" * self.tile.swap)

    @cached_property
    def piece_bytes(self) -> Pair:
        scales = self.tile.m + (_SCALE_RUN + 1) * (self.kind.grouped and not self.tile.swap)  # see SKIP_OFFSET
        x = self.tile.m * LINE_BYTES
        w = round_up(self._x_scales_offset_bytes + _SCALE_BYTES * scales, SWIZZLE_PERIOD_BYTES)
        return Pair(w, x) if self.tile.swap else Pair(x, w)

    @cached_property
    def blocks(self) -> int:
        return 2 if sum(self.block_bytes) <= 17 * 1024 else 1

    @cached_property
    def operand_registers(self) -> int:
        """A thread holds its scales while the tensor cores work."""
        return self.tile.columns // 4 if self.tile.swap else 4

    @property
    def instructions(self) -> float:
        """With the weight on A, a thread also reads a scale for each of its columns, and multiplies it by its rows'."""
        tile = self.tile
        factors = tile.swap * (tile.columns / 8 + tile.accumulators / (1 + (self.kind.scale_rows > 1)))
        return super().instructions + self.blocks * factors

    @cached_property
    def counts(self) -> dict[str, Any]:
        """With the weight on A, each warp's read of eight columns' scales holds shared memory for about two cycles."""
        counts = super().counts
        reads = self.tile.swap * self.blocks * counts["warps"] * self.tile.columns / 8
        return counts | {"operand_bytes": counts["operand_bytes"] + 2 * reads * LINE_BYTES}

    @property
    def constants(self) -> dict[str, int]:
        return super().constants | {
            "WEIGHTS_ON_A": self.tile.swap,
            "OVERLAPS_SUMS": self.overlaps_sums,
            "X_SCALES_OFFSET": self._x_scales_offset_bytes,
        }

    @property
    def declarations(self) -> str:
        return _X_SCALES.declaration + super().declarations

    @property
    def row_multiples(self) -> Pair:
        """A box of x's scales starts on 16 bytes."""
        return super().row_multiples if self.tile.swap else super().row_multiples._replace(a=_SCALE_RUN)

    def x_input(self, gemm: Gemm) -> Input:
        m, scales = gemm.problem.m, gemm.x_scales
        row_stride, block_stride = scales.strides if scales else (0, 0)
        layout = _X_SCALES.pack(
            row_stride=row_stride,
            block_stride=block_stride,
            batches=scales.batch_strides if scales else (),
            last_row=m - 1,
            present=scales is not None,
        )
        codes, parameters = super().x_input(gemm), (Pointer(Slot.X_SCALES) if scales else bytes(8), layout)
        if self.tile.swap:
            return codes._replace(parameters=parameters, gathers=True)
        pitch_bytes = _SCALE_BYTES * block_stride
        in_lines = row_stride == 1 and block_stride >= m and pitch_bytes % ALIGNMENT_BYTES == 0 and pitch_bytes < 2**40
        in_order = not (self.kind.grouped and gemm.groups.gathers)
        if not (scales and in_lines and in_order and scales.aligned and not any(scales.batch_strides)):
            return codes._replace(parameters=(*parameters, codes.map), gathers=True)  # whose last map goes unused
        sizes = (m, ceil_div(gemm.problem.k, X_SCALE_COLUMNS), 1)
        tokens = min(self.tile.rows + _SCALE_RUN * self.kind.grouped, round_up(m, _SCALE_RUN))
        lines = TensorMap(Slot.X_SCALES, _SCALE_BYTES, sizes, (pitch_bytes, pitch_bytes), (tokens, 1, 1))
        return codes._replace(parameters=(*parameters, lines), block_bytes=codes.block_bytes + _SCALE_BYTES * tokens)

    @cached_property
    def _x_scales_offset_bytes(self) -> int:
        return self.codes_bytes + round_up(self.scales_bytes, _BOX_ALIGNMENT_BYTES)
