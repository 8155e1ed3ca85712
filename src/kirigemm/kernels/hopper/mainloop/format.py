"""This is what every format declares. What a format does not override is as for two plain operands."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from kirigemm import dtypes
from kirigemm.arithmetic import ceil_div, round_up
from kirigemm.kernels.counts import Loop, energy_share
from kirigemm.kernels.gemm import Gemm, Slot
from kirigemm.kernels.hopper import maps
from kirigemm.kernels.hopper.mainloop import wgmma
from kirigemm.kernels.hopper.maps import Input
from kirigemm.kernels.hopper.tile import SLAB_ROWS, SWIZZLE_PERIOD_BYTES, Tile
from kirigemm.problem import Kind

LINE_BYTES = 128  # of a plain operand's row in one block of k: the width of the swizzle

# Tiles' columns, by their rows. For aligned inputs the model ranks at most 24, which bounds the kernels of one layer.
Menu = Mapping[int, Sequence[int]]

_GATED_MENU: Menu = {128: (8, 16, 32, 64), 256: (16, 32, 48, 64, 80, 96, 128, 144, 160, 192)}


class Pair(NamedTuple):
    """Holds a number for each of wgmma's operands."""

    a: int
    b: int


class Format(abc.ABC):
    """A format loads and multiplies the stages of one tile.

    A block is the least run of k that it loads, and a stage holds one or two.
    """

    name: ClassVar[str]  # also that of its .cuh file
    loop = Loop.SPECIALISED
    gathers = False  # a stage may need copies that TMA cannot make

    def __init__(self, tile: Tile) -> None:
        self.tile, self.kind = tile, tile.kind

    @staticmethod
    @abc.abstractmethod
    def takes(kind: Kind) -> bool: ...

    @classmethod
    @abc.abstractmethod
    def tiles(cls, kind: Kind, swap: bool) -> Iterator[Tile]:
        """Lists the menu, which is empty if the operands cannot go that way round."""

    @classmethod
    def gated_tiles(cls, kind: Kind, gate: str) -> Iterator[Tile]:
        """Lists the menu under a gate, for which each warpgroup has two slabs."""
        most = max(tile.columns for tile in cls.tiles(kind, True) if tile.rows == 256)
        for rows, widths in _GATED_MENU.items():
            yield from (Tile(rows, columns, kind, True, gate=gate) for columns in widths if columns <= most)

    @staticmethod
    def layout_read(kind: Kind) -> str:
        """wgmma transposes only 16-bit elements, and a group may start on any row of x only if that lies along k."""
        return "nt" if kind.x.bits != 16 else "n" + kind.layout[1] if kind.grouped else kind.layout

    @property
    def words(self) -> tuple[str, ...]:
        """Names what, beside the tile and its types, tells this kernel from others."""
        return ()

    @property
    def is_ranked(self) -> bool:
        """Says whether the model considers the tile. Many narrow boxes of a transposed B load slowly."""
        return self.line_bytes.b >= min(64, 2 * self.tile.columns)

    @property
    def sliced_menu(self) -> Menu:
        """Lists the tiles that the model may slice through the workspace. Each is two more kernels."""
        return {64: (16, 32, 64), 128: (48, 96, 128, 192, 256)}

    def needs_misalignment(self, sliced: bool) -> bool:
        """Says whether the model considers the tile only where an input's rows do not start on cache lines."""
        return False

    # ---- A stage

    @cached_property
    def block_k(self) -> int:
        return LINE_BYTES // self.kind.x.size_bytes

    @cached_property
    def loaded_columns(self) -> int:
        """Counts the rows of B in a stage."""
        return self.tile.columns

    @cached_property
    def line_bytes(self) -> Pair:
        """Gives the length of a line in shared memory, which is also the width of its swizzle."""
        across_k = next(width for width in (128, 64, 32, 16) if 2 * self.loaded_columns % width == 0)
        return Pair(LINE_BYTES, across_k if self.tile.transposed[1] else LINE_BYTES)

    @cached_property
    def slab_bytes(self) -> int:
        return SLAB_ROWS * LINE_BYTES

    @cached_property
    def piece_bytes(self) -> Pair:
        """Gives the size of one block of a piece of A, and of B."""
        slabs = self.tile.rows // self.tile.pieces // SLAB_ROWS
        return Pair(slabs * self.slab_bytes, self.loaded_columns * LINE_BYTES)

    @cached_property
    def block_bytes(self) -> Pair:
        return self.piece_bytes._replace(a=self.tile.pieces * self.piece_bytes.a)

    @cached_property
    def blocks(self) -> int:
        """Counts the blocks in a stage. A small block is multiplied in less time than its barriers take."""
        return 2 if sum(self.block_bytes) <= 16 * 1024 else 1

    @property
    def step_k(self) -> int:
        return self.blocks * self.block_k

    @cached_property
    def stage_bytes(self) -> int:
        return round_up(self.blocks * sum(self.block_bytes), SWIZZLE_PERIOD_BYTES)

    @cached_property
    def own_bytes(self) -> int:
        """Gives the shared memory that it needs beside the stages."""
        return 0

    # ---- The multiply loop

    @cached_property
    def parts(self) -> int:
        """Counts the instructions for one block of one slab."""
        return 4

    @cached_property
    def promotes(self) -> bool:
        """Says whether a warpgroup waits for short sums from the tensor cores, and adds them up in fp32."""
        return promotes(self.kind)

    @cached_property
    def overlaps_sums(self) -> bool:
        """Says whether a warpgroup multiplies one block while it adds the last. Smaller tiles are slower that way."""
        tile = self.tile
        fits = tile.slabs == 1 and tile.warpgroups <= 2 and 3 * tile.accumulators + 2 * self.operand_registers <= 200
        return self.promotes and fits and tile.rows * tile.columns >= 64 * 128

    @cached_property
    def sum_registers(self) -> int:
        return self.tile.accumulators + (self.promotes + self.overlaps_sums) * self.tile.columns // 2

    @cached_property
    def operand_registers(self) -> int:
        return 0

    @property
    def registers(self) -> int:
        """Counts what a consumer thread holds while it multiplies."""
        return self.sum_registers + (1 + self.overlaps_sums) * self.operand_registers

    @property
    def constants(self) -> dict[str, int]:
        """Gives what the format's own device code needs to know."""
        return {"PROMOTES": self.promotes, "OVERLAPS_SUMS": self.overlaps_sums}

    @property
    def declarations(self) -> str:
        """Gives the generated device code, which includes the function `wgmma`."""
        return wgmma.function(self.tile, self.block_k // self.parts)

    @cached_property
    def counts(self) -> dict[str, Any]:
        """Counts a step's work, as fields of `Counts`."""
        tile, slabs, lines = self.tile, self.tile.rows // SLAB_ROWS, self.line_bytes
        runs = Pair(*(line if across else LINE_BYTES for line, across in zip(lines, tile.transposed, strict=True)))
        waits = self.promotes and not self.overlaps_sums
        return {
            "loop": self.loop,
            "step_k": self.step_k,
            "warps": 4 * tile.consumer_warpgroups,
            "held_stages": not waits,  # a warpgroup that does not wait for its multiplies holds a stage back
            "multiply_cycles": self.blocks * self.parts * slabs * self.wgmma_cycles,
            "operand_bytes": self.blocks * (self.block_bytes.a + slabs * self.block_bytes.b),  # each slab reads all B
            "x_run_bytes": runs.b if tile.swap else runs.a,
            "w_run_bytes": runs.a if tile.swap else runs.b,
            "energy_share": energy_share(self.kind),
            "instructions": self.instructions,
            "waited_share": waits / tile.warpgroups,
            "exchanged_bytes": 2 * self.own_bytes,
        }

    @property
    def wgmma_cycles(self) -> float:
        """Gives the whole SM's time for one instruction, which is the same for every type, dense or 2:4."""
        return self.tile.columns / 2

    @property
    def instructions(self) -> float:
        """Counts what each warp issues in a step beside its multiplies."""
        return self.promotes * self.blocks * self.tile.accumulators

    # ---- The loads

    @cached_property
    def cuts_block(self) -> bool:
        """Says whether a k shorter than a block leaves out the parts past its end, which TMA is slow to fill in."""
        return False

    @property
    def row_multiples(self) -> Pair:
        """Says on which rows a tile may start. A box starts on 16 bytes of a line."""
        return Pair(*(8 if transposed else 1 for transposed in self.tile.transposed))

    def parts_for(self, k: int) -> int:
        """Counts the parts of a block that are multiplied."""
        return min(ceil_div(k * self.parts, self.block_k), self.parts) if self.cuts_block else self.parts

    def x_input(self, gemm: Gemm) -> Input:
        return self._plain_input(gemm, Slot.X, not self.tile.swap)

    def w_input(self, gemm: Gemm) -> Input:
        return self._plain_input(gemm, Slot.W, self.tile.swap)

    def _plain_input(self, gemm: Gemm, slot: Slot, is_a: bool) -> Input:
        tile, line_bytes = self.tile, self.line_bytes
        rows, width_bytes = (tile.rows // tile.pieces, line_bytes.a) if is_a else (tile.columns, line_bytes.b)
        block_k = self.block_k // self.parts * self.parts_for(gemm.problem.k)
        return maps.plain_input(gemm, slot, rows, width_bytes, block_k)


def promotes(kind: Kind) -> bool:
    return kind.x in dtypes.FP8 and not kind.fast_accumulate


def tiles_on(menu: Menu, kind: Kind, swap: bool) -> Iterator[Tile]:
    return (Tile(rows, columns, kind, swap) for rows in menu for columns in menu[rows])
