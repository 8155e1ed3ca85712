"""This is what every scheduler declares, and the part of planning a grid that they share."""

import abc
import functools
from typing import Any, ClassVar, NamedTuple

from kirigemm.arithmetic import ceil_div, round_up
from kirigemm.errors import UnsupportedError
from kirigemm.kernels.gemm import Gemm
from kirigemm.kernels.hopper.config import Config, Sharers
from kirigemm.kernels.hopper.mainloop import Format
from kirigemm.kernels.hopper.mainloop.format import Pair
from kirigemm.kernels.structs import Struct
from kirigemm.launch import Pointer

DIVISOR = Struct("Divisor", multiplier="u32", shift="u32")
ANYWHERE = 2**32 - 1  # as the last coordinate on which a tile may start

_MAX_CTAS = 2**31 - 1


class Schedule(NamedTuple):
    ctas: int
    cluster: int
    is_one_wave: bool  # no CTA has a second work item
    prefetchable_blocks: int  # of a CTA's first work item, if that is known before the last kernel ends
    rows_per_weight: float  # of x
    fields: dict[str, Any]  # its share of `Params`
    parameters: tuple[Pointer | bytes, ...] = ()  # SCHEDULER_PARAMETERS
    workspace_bytes: int = 0
    summing_grid: tuple[int, int, int] | None = None  # of a second kernel, which adds up what the workspace holds


class Scheduler(abc.ABC):
    """A scheduler plans the grid and the work items for one size of tile."""

    name: ClassVar[str]  # also that of its .cuh file
    fields: ClassVar[dict[str, Any]]  # of `Params`, beyond those that every scheduler has
    own_bytes = 0  # of shared memory
    gathers = False  # it needs the gather warp

    def __init__(self, format: Format) -> None:
        self.format, self.tile, self.row_multiples = format, format.tile, format.row_multiples

    @abc.abstractmethod
    def schedule(self, gemm: Gemm, config: Config) -> Schedule: ...

    def _grid(self, gemm: Gemm, config: Config, units: int, unit: Pair) -> Schedule:
        """Plans persistent clusters, or with split-K, one cluster for each unit."""
        blocks = ceil_div(gemm.problem.k, self.format.block_k)
        steps = ceil_div(blocks, self.format.blocks)
        split = min(config.split_k, steps)
        cluster = unit.a * unit.b * split
        if units * cluster > _MAX_CTAS:
            size = f"{config.tile_m}x{config.tile_n}"
            raise UnsupportedError(f"{gemm.problem} has more than {_MAX_CTAS:,} tiles of {size}.")
        clusters = units if split > 1 else min(units, max(config.grid // cluster, 1))
        fields = {"blocks": blocks, "steps": steps, "split": split, "by_split": divisor(split)} | _unit_fields(unit)
        return Schedule(clusters * cluster, cluster, clusters == units, blocks // split, gemm.problem.m, fields)


@functools.cache
def unit_of(sharers: Sharers, swap: bool) -> Pair:
    """Counts a unit's tiles along A and along B. Those along m share w, and those along n share x."""
    return Pair(sharers.x, sharers.w) if swap else Pair(sharers.w, sharers.x)


@functools.cache
def _unit_fields(unit: Pair) -> dict[str, Any]:
    return {
        "by_unit_a": divisor(unit.a),
        "unit_a": unit.a,
        "unit_b": unit.b,
        "unit_tiles": unit.a * unit.b,
        "sharers_of_a": sum(1 << place * unit.a for place in range(unit.b)) if unit.b > 1 else 0,
        "sharers_of_b": 2**unit.a - 1 if unit.a > 1 else 0,
    }


def last_coord(gemm: Gemm, size: int, tile_size: int, multiple: int) -> int:
    """Moves an edge tile back inside the matrix, unless there is a c: that may be the output, and must be read once."""
    return ANYWHERE if gemm.epilogue.c else max(round_up(size, multiple) - tile_size, 0)


@functools.lru_cache(maxsize=1024)
def divisor(value: int) -> bytes:
    """Turns a division by `value` into a multiplication, exactly for every dividend below 2**31."""
    shift = (value - 1).bit_length()
    return DIVISOR.pack(multiplier=ceil_div(2 ** (31 + shift), value), shift=shift)
