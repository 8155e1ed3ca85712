"""In the narrow format a quantised weight is unpacked into registers, as wgmma's A, against 16-bit activations."""

from collections.abc import Iterator
from functools import cached_property

from kirigemm import dtypes
from kirigemm.arithmetic import ceil_div, round_up
from kirigemm.formats.quantized import BLOCK_COLUMNS, PACKED_BLOCK_BYTES
from kirigemm.kernels.counts import Loop
from kirigemm.kernels.gemm import Gemm, Slot
from kirigemm.kernels.hopper import maps
from kirigemm.kernels.hopper.mainloop import wgmma
from kirigemm.kernels.hopper.mainloop.format import LINE_BYTES, Menu, Pair
from kirigemm.kernels.hopper.mainloop.quantized import Quantized
from kirigemm.kernels.hopper.maps import L2_PROMOTION_BYTES, PACKED_ROW_BYTES, Input
from kirigemm.kernels.hopper.tile import SLAB_ROWS, SWIZZLE_PERIOD_BYTES, Tile
from kirigemm.launch import TensorMap
from kirigemm.problem import Kind

# By the warpgroups along k. Unpacking takes longer than a narrow multiply, so those tiles want many warps.
_MENUS: dict[int, Menu] = {
    1: {64: (16, 64), 128: (8, 16, 32, 48, 64, 96, 128, 192, 256), 192: (8, 16, 64, 128), 256: (8, 128, 160)},
    2: {64: (8, 16, 32, 64)},
    4: {64: (8, 16)},
}
_GATED_MENUS: dict[int, Menu] = {2: {128: (8, 16, 32), 256: (8, 16)}, 4: {128: (8, 16)}}
_PART_K = 16
_LEAST_WGMMA_CYCLES = 14  # to hand over A from registers
_MOST_STAGE_BYTES = 26 * 1024  # unless the least block is larger


class Narrow(Quantized):
    name = "narrow"
    loop = Loop.UNPACKING
    blocks = 1

    @staticmethod
    def takes(kind: Kind) -> bool:
        return kind.scale is not None and kind.x.bits == 16

    @staticmethod
    def layout_read(kind: Kind) -> str:
        return "nt"

    @classmethod
    def tiles(cls, kind: Kind, swap: bool) -> Iterator[Tile]:
        for along_k, menu in _MENUS.items() if swap else ():
            for rows in menu:
                yield from (Tile(rows, columns, kind, swap, along_k, one_slab=columns <= 64) for columns in menu[rows])

    @classmethod
    def gated_tiles(cls, kind: Kind, gate: str) -> Iterator[Tile]:
        yield from super().gated_tiles(kind, gate)
        for along_k, menu in _GATED_MENUS.items():
            yield from (Tile(rows, columns, kind, True, along_k, gate=gate) for rows in menu for columns in menu[rows])

    @property
    def sliced_menu(self) -> Menu:
        return {64: (16, 64), 128: (32, 64, 128, 256), 192: (8, 128)}

    @cached_property
    def block_k(self) -> int:
        tile, least = self.tile, BLOCK_COLUMNS * self.tile.warpgroups_k
        column_bytes = tile.rows * self.encoding.code.bits // 8 + 2 * tile.columns
        longer = (k for k in (2 * least, 256, 128) if least <= k and k * column_bytes <= _MOST_STAGE_BYTES)
        return max(longer, default=least)

    @cached_property
    def parts(self) -> int:
        return self.block_k // _PART_K

    @cached_property
    def run(self) -> int:
        """Counts the parts that are unpacked together. A warpgroup has an even number of runs in a stage."""
        return 1 if self.tile.accumulators >= 128 or (self.tile.gate and self.tile.columns <= 64) else 2

    @cached_property
    def line_bytes(self) -> Pair:
        """Codes of 8 bits lie in lines that no two warpgroups along k share."""
        return Pair(min(self.block_k // self.tile.warpgroups_k, LINE_BYTES), LINE_BYTES)

    @cached_property
    def slab_bytes(self) -> int:
        return self.codes_bytes // self.weight_slabs

    @cached_property
    def piece_bytes(self) -> Pair:
        return Pair(
            round_up(self.codes_bytes + self.scales_bytes, SWIZZLE_PERIOD_BYTES), 2 * self.block_k * self.tile.columns
        )

    @cached_property
    def own_bytes(self) -> int:
        return round_up(4 * (self.tile.warpgroups_k - 1) * self.tile.rows * self.tile.columns, SWIZZLE_PERIOD_BYTES)

    @cached_property
    def operand_registers(self) -> int:
        return self.tile.slabs * (8 * self.run + 8)

    @property
    def wgmma_cycles(self) -> float:
        return max(super().wgmma_cycles, _LEAST_WGMMA_CYCLES)

    @property
    def instructions(self) -> float:
        """Each wgmma takes four registers of weights, which unpack.cuh makes, and each group new scales."""
        encoding, x, tile = self.encoding, self.kind.x, self.tile
        scale_fits = encoding.scale in (x, dtypes.E4M3) or (encoding.scale, x) == (dtypes.E8M0, dtypes.BF16)
        in_two = (encoding.code.bits, encoding.scale, x) == (4, dtypes.FP16, dtypes.BF16)
        in_fp32 = not in_two and (not scale_fits or (encoding.code.bits == 8 and x is dtypes.BF16))
        unpacking = {dtypes.INT4: 2.25, dtypes.E2M1: 4.5, dtypes.INT8: 3.5, dtypes.E4M3: 2.5}[encoding.code]
        for_part = 4 * (unpacking + (5 if in_fp32 else 2 if in_two else 1)) + 3
        for_group = (
            (4 + 6 * encoding.zero_points) * _PART_K / min(encoding.group_columns or self.block_k, BLOCK_COLUMNS)
        )
        return tile.slabs * self.parts / tile.warpgroups_k * (for_part + for_group)

    @property
    def constants(self) -> dict[str, int]:
        return super().constants | {
            "CODE_BITS": self.encoding.code.bits,
            "CODE_IS_INTEGER": self.encoding.code in (dtypes.INT4, dtypes.INT8),
            "ZERO_POINTS": self.encoding.zero_points,
            "RECORD_SCALE_BYTES": self.encoding.record_scale_bytes,
            "PACKED_CHUNK_ROWS": PACKED_BLOCK_BYTES // PACKED_ROW_BYTES,
            "RUN_PARTS": self.run,
            "FORMAT_BYTES": self.own_bytes,
        }

    @property
    def declarations(self) -> str:
        return wgmma.function(self.tile, _PART_K, a_in_registers=True)

    def codes_input(self, gemm: Gemm) -> Input:
        if self.encoding.code.bits == 8:
            rows = super().codes_input(gemm)
            return rows._replace(parameters=(bytes(4),))
        slab_rows = ceil_div(gemm.problem.k, BLOCK_COLUMNS) * PACKED_BLOCK_BYTES // PACKED_ROW_BYTES
        depths, length = maps.input_depths(gemm, gemm.w, 0), PACKED_ROW_BYTES // 2
        codes = TensorMap(
            Slot.W,
            2,
            (length, ceil_div(gemm.problem.n, SLAB_ROWS) * slab_rows, depths.size),
            (PACKED_ROW_BYTES, depths.stride or PACKED_ROW_BYTES),
            (length, self.slab_bytes // PACKED_ROW_BYTES, 1),
            l2_promotion_bytes=L2_PROMOTION_BYTES,
        )
        return Input(codes, depths.of_batches, self.codes_bytes, (slab_rows.to_bytes(4, "little"),))
