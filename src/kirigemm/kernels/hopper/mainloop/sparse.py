"""In the 2:4 format the weight is compressed, and is wgmma's A, since only that operand can be sparse."""

from collections.abc import Iterator
from functools import cached_property

from kirigemm import dtypes
from kirigemm.formats import sparse as layout
from kirigemm.kernels.counts import Loop
from kirigemm.kernels.gemm import Gemm, Slot
from kirigemm.kernels.hopper import maps
from kirigemm.kernels.hopper.mainloop import wgmma
from kirigemm.kernels.hopper.mainloop.format import LINE_BYTES, Format, Menu, Pair, promotes, tiles_on
from kirigemm.kernels.hopper.maps import L2_PROMOTION_BYTES, PACKED_ROW_BYTES, Input
from kirigemm.kernels.hopper.tile import SLAB_ROWS, Tile
from kirigemm.launch import TensorMap
from kirigemm.problem import Kind

_MENU: Menu = {
    64: (8, 16, 32, 48, 64, 96, 128),
    128: (8, 48, 64, 96, 128, 224, 256),
    192: (16, 64, 96, 128, 192),
    256: (16, 32, 96, 128, 192),
}
_PROMOTING_MENU: Menu = {
    64: (8, 16, 32, 48, 64, 96, 128),
    128: (8, 16, 32, 48, 64, 96, 128, 160, 192),
    192: (16, 64, 96),
    256: (16, 32, 64, 96),
}


class Sparse(Format):
    name = "sparse"
    overlaps_sums = False
    loop = Loop.SPARSE
    parts = 2

    @staticmethod
    def takes(kind: Kind) -> bool:
        return kind.sparse

    @classmethod
    def tiles(cls, kind: Kind, swap: bool) -> Iterator[Tile]:
        return tiles_on({} if not swap else _PROMOTING_MENU if promotes(kind) else _MENU, kind, swap)

    @cached_property
    def line_bytes(self) -> Pair:
        return super().line_bytes._replace(a=LINE_BYTES // 2)

    @cached_property
    def slab_bytes(self) -> int:
        return layout.block_bytes(self.kind.w)

    @cached_property
    def blocks(self) -> int:
        if self.promotes:
            return 2  # the run that is summed at once, which no tile may change if bits are not to depend on m
        return 2 if sum(self.block_bytes) <= (34 if self.tile.columns >= 64 else 16) * 1024 else 1

    @property
    def instructions(self) -> float:
        return self.promotes * self.tile.accumulators

    @property
    def constants(self) -> dict[str, int]:
        return super().constants | {
            "ROUNDS_TO_TF32": self.kind.w is dtypes.TF32,
            "METADATA_OFFSET": layout.VALUES_BYTES,
            "PLANES": layout.planes(self.kind.w),
            "PLANE_BYTES": layout.PLANE_BYTES,
            "COMPRESSED_ROWS_PER_SLAB": self.slab_bytes // PACKED_ROW_BYTES,
        }

    @property
    def declarations(self) -> str:
        return wgmma.function(self.tile, self.block_k // self.parts, with_metadata=True)

    @property
    def row_multiples(self) -> Pair:
        return super().row_multiples._replace(a=SLAB_ROWS)

    def w_input(self, gemm: Gemm) -> Input:
        """The stored blocks are swizzled already, so they move as plain rows. Each block of k is a depth."""
        k_blocks, slabs, slab_bytes = layout.compressed_shape(gemm.problem.n, gemm.problem.k, self.kind.w)
        depth_bytes, row = slabs * slab_bytes, PACKED_ROW_BYTES
        depths = maps.input_depths(gemm, gemm.w, depth_bytes)

        def rows_of(element_bytes: int, box_bytes: int, rounds: bool = False) -> TensorMap:
            sizes = (row // element_bytes, depth_bytes // row, depths.size - 1 + k_blocks)
            box = (row // element_bytes, box_bytes // row, 1)
            return TensorMap(Slot.W, element_bytes, sizes, (row, depth_bytes), box, 0, L2_PROMOTION_BYTES, rounds)

        if self.kind.w is dtypes.TF32:
            metadata = rows_of(2, layout.PLANE_BYTES)
            return Input(rows_of(4, layout.VALUES_BYTES, True), depths.of_batches, self.piece_bytes.a, (metadata,))
        return Input(rows_of(2, self.piece_bytes.a), depths.of_batches, self.piece_bytes.a)
