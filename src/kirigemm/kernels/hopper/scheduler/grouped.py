"""The grouped scheduler serves rows of x that are divided among many weights, at ends that only the device knows."""

from typing import Any, ClassVar

from kirigemm import dtypes
from kirigemm.arithmetic import ceil_div
from kirigemm.errors import InputError, UnsupportedError
from kirigemm.kernels.gemm import ALIGNMENT_BYTES, MAX_GROUPS, Gemm, Slot
from kirigemm.kernels.hopper.config import MULTICASTS, Config
from kirigemm.kernels.hopper.scheduler.scheduler import (
    DIVISOR,
    Schedule,
    Scheduler,
    divisor,
    last_coord,
    unit_of,
)
from kirigemm.launch import Pointer


class Grouped(Scheduler):
    name = "grouped"
    own_bytes = 8 * MAX_GROUPS + 8  # `GroupTable`
    gathers = True
    fields: ClassVar[dict[str, Any]] = {
        "by_span": DIVISOR,  # the units of one span
        "by_span_rows": DIVISOR,
        "ends_stride": "i64",
        "x_row_bytes": "i64",
        "x_pitch_bytes": "u32",  # 0 unless rows are gathered
        "groups": "u32",
        "first_search_stride": "u32",
        "ends_are_wide": "u32",
        "ends_are_older": "u32",
        "clears_rest": "u32",
    }

    def schedule(self, gemm: Gemm, config: Config) -> Schedule:
        """The grid suits the most spans that any ends could make."""
        problem, groups, tile = gemm.problem, gemm.groups, self.tile
        self._check(gemm, config)
        sharers = MULTICASTS[config.multicast]
        if groups.gathers:  # only TMA can multicast x
            sharers = sharers._replace(x=1)
        tile_n = tile.out_rows if tile.swap else tile.columns
        size_n, with_rows = problem.n * tile.out_rows // tile.rows, min(problem.groups, problem.m)
        units_a, span_rows = ceil_div(size_n, tile_n * sharers.x), tile.m * sharers.w
        spans, unit = with_rows + (problem.m - with_rows) // span_rows, unit_of(sharers, tile.swap)
        width, element_bytes = min(config.group, spans), problem.kind.x.size_bytes
        schedule, (row_stride, _) = self._grid(gemm, config, spans * units_a, unit), gemm.x.strides
        schedule.fields.update(
            by_span=divisor(units_a),
            by_span_rows=divisor(span_rows),
            by_raster=divisor(units_a * width),
            units_a=units_a,
            raster_width=width,
            last_coord_a=last_coord(gemm, size_n, tile_n, self._row_multiple),
            ends_stride=groups.ends_stride,
            x_pitch_bytes=groups.gathers * (row_stride * element_bytes or ALIGNMENT_BYTES),
            x_row_bytes=problem.k * element_bytes,
            groups=problem.groups,
            first_search_stride=2 ** (problem.groups - 1).bit_length() // 2,
            ends_are_wide=groups.ends_are_wide,
            ends_are_older=groups.ends_are_older,
            clears_rest=groups.clears_rest,
        )
        return schedule._replace(
            prefetchable_blocks=schedule.prefetchable_blocks * groups.ends_are_older,
            rows_per_weight=problem.m / with_rows,
            parameters=(Pointer(Slot.ENDS), Pointer(Slot.X), Pointer(Slot.X_ROWS) if groups.gathers else bytes(8)),
        )

    @property
    def _row_multiple(self) -> int:
        """Says on which columns of the output a tile may start."""
        of_weight = self.row_multiples.a if self.tile.swap else self.row_multiples.b
        return ceil_div(of_weight, 2 if self.tile.gate == "interleaved" else 1)

    def _check(self, gemm: Gemm, config: Config) -> None:
        problem = gemm.problem
        if self.tile.gate and config.split_k > 1:
            raise InputError("A grouped product cannot split k if it has a gate.")
        if gemm.groups.gathers and problem.kind.x is dtypes.TF32:
            raise UnsupportedError("Rows cannot be gathered in TF32, since only TMA rounds them.")
        if gemm.groups.gathers and max(gemm.x.strides) * problem.kind.x.size_bytes >= 2**32:
            raise UnsupportedError("The rows of x lie 4 GiB or more apart. Pass a contiguous copy.")
        if self.tile.gate and problem.n % (2 * self._row_multiple if self.tile.pieces == 2 else 2):
            raise UnsupportedError(f"The gate and up of {problem} do not start on rows that the kernel can load.")
