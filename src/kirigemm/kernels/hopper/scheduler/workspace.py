"""The workspace scheduler cuts the tiles of a last, short wave along k, so that every SM has a share of them."""

from typing import Any, ClassVar

from kirigemm.arithmetic import ceil_div
from kirigemm.kernels.gemm import Gemm, Slot
from kirigemm.kernels.hopper.config import Config
from kirigemm.kernels.hopper.scheduler.persistent import Persistent
from kirigemm.kernels.hopper.scheduler.scheduler import ANYWHERE, DIVISOR, Schedule, divisor
from kirigemm.launch import Pointer

SUMMING_THREADS = 256
SUMMING_BYTES = 16 * SUMMING_THREADS  # of shared memory, ahead of the epilogue's tables
MAX_WORKSPACE_BYTES = 64 * 2**20

_SUM_BYTES = 4
_SLICES_PER_LANE = 9  # the loads that sum_slices.cu has in flight
_MAX_LANES_LOG2 = 4  # so that a warp still reads whole lines


class Workspace(Persistent):
    name = "workspace"
    fields: ClassVar[dict[str, Any]] = Persistent.fields | {
        "by_sliced_units": DIVISOR,
        "whole_units": "u32",
        "sliced_units": "u32",
        "slices": "u32",
        "slice_steps": "u32",
        "longer_slices": "u32",
        "lanes_log2": "u32",  # that add up one quad
    }

    def schedule(self, gemm: Gemm, config: Config) -> Schedule:
        """`units` comes to count the work items. The last wave is cut even if it is full, into one slice."""
        schedule, tile = super().schedule(gemm, config), self.tile
        fields, cluster = schedule.fields, schedule.cluster
        unit_bytes = cluster * tile.rows * tile.columns * _SUM_BYTES
        places = min(max(config.grid // cluster, 1), MAX_WORKSPACE_BYTES // unit_bytes)
        whole = (fields["units"] - 1) // places * places
        sliced = fields["units"] - whole
        slices = min(places // sliced, fields["steps"])
        lanes_log2 = min((ceil_div(slices, _SLICES_PER_LANE) - 1).bit_length(), _MAX_LANES_LOG2)
        fields.update(
            units=whole + sliced * slices,
            last_wave=max(whole - places, 0),
            by_sliced_units=divisor(sliced),
            whole_units=whole,
            sliced_units=sliced,
            slices=slices,
            slice_steps=fields["steps"] // slices,
            longer_slices=fields["steps"] % slices,
            lanes_log2=lanes_log2,
        )
        if whole:  # a sliced tile's bits differ from a whole one's, so no two tiles may overlap
            fields.update(last_coord_a=ANYWHERE, last_coord_b=ANYWHERE)
        return schedule._replace(
            ctas=cluster * (places if whole else sliced * slices),
            is_one_wave=not whole,
            prefetchable_blocks=schedule.prefetchable_blocks // (1 if whole else slices),
            parameters=(Pointer(Slot.WORKSPACE),),
            workspace_bytes=sliced * slices * unit_bytes,
            summing_grid=(ceil_div(tile.rows * tile.columns // 4 << lanes_log2, SUMMING_THREADS), sliced, cluster),
        )
