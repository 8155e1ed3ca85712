"""The persistent scheduler serves a product, or a batch of them, whose sizes the host knows."""

import functools
from typing import Any, ClassVar

from kirigemm.arithmetic import ceil_div
from kirigemm.kernels.gemm import Gemm
from kirigemm.kernels.hopper.config import MULTICASTS, Config
from kirigemm.kernels.hopper.scheduler.scheduler import (
    DIVISOR,
    Schedule,
    Scheduler,
    divisor,
    last_coord,
    unit_of,
)


class Persistent(Scheduler):
    name = "persistent"
    fields: ClassVar[dict[str, Any]] = {
        "by_matrix": DIVISOR,  # the units in one matrix of the batch
        "by_width": DIVISOR,  # of a raster group
        "by_last_width": DIVISOR,  # of a last one that is narrower
        "units": "u32",  # of the whole batch
        "last_wave": "u32",  # the first unit of it
        "units_b": "u32",
        "last_coord_b": "u32",
    }

    def schedule(self, gemm: Gemm, config: Config) -> Schedule:
        problem, tile, multiples = gemm.problem, self.tile, self.row_multiples
        unit = unit_of(MULTICASTS[config.multicast], config.swap)
        size_a, size_b = (problem.n, problem.m) if config.swap else (problem.m, problem.n)
        units_a = ceil_div(size_a, tile.rows * unit.a)
        units_b = ceil_div(size_b, tile.columns * unit.b)
        units = problem.batch * units_a * units_b
        schedule = self._grid(gemm, config, units, unit)
        fields = schedule.fields
        fields |= _order(units, units_a, units_b, config.group, schedule.ctas // schedule.cluster)
        fields["last_coord_a"] = last_coord(gemm, size_a, tile.rows, multiples.a)
        fields["last_coord_b"] = last_coord(gemm, size_b, tile.columns, multiples.b)
        return schedule


@functools.lru_cache(maxsize=1024)  # which serves every m that has as many tiles
def _order(units: int, units_a: int, units_b: int, group: int, clusters: int) -> dict[str, Any]:
    """Gives the fields that number the units."""
    width = min(group, units_b)
    return {
        "by_matrix": divisor(units_a * units_b),
        "by_raster": divisor(units_a * width),
        "by_width": divisor(width),
        "by_last_width": divisor(units_b % width or width),
        "units": units,
        "last_wave": (units - 1) // clusters * clusters,
        "units_a": units_a,
        "units_b": units_b,
        "raster_width": width,
    }
