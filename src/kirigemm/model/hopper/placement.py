"""What a grid's size costs, through where its CTAs land.

A kernel starts while the one before it still runs. If both grids fit on the card, its CTAs spread evenly. If not, it
takes the idle SMs first and then whichever come free, so some GPCs end up full and others nearly empty. A GPC's link
to L2 is shared, and the fullest GPC finishes last.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kirigemm.hardware import Gpu

SMS_PER_GPC = 17.6  # on average; a cluster of more than two fits only into the whole GPCs, which come to 18.9
_SMS_PER_WHOLE_GPC = 18.9


class Placement(NamedTuple):
    """Each entry has one value for each number of running clusters."""

    x_sharers: NDArray[np.float64]  # other clusters in the fullest GPC, whose loads a cluster's may coalesce with
    w_sharers: NDArray[np.float64]
    gpc_us_per_byte: NDArray[np.float64]  # for a byte that each cluster in that GPC loads
    ctas_on_sm: NDArray[np.float64]  # on a busy one
    launch_us: NDArray[np.float64]
    dram_cost: NDArray[np.float64]
    long_stream_dram_cost: NDArray[np.float64]
    ends_cost: NDArray[np.float64]  # of a CTA's prologue and epilogue


@functools.lru_cache(maxsize=32)
def placements(gpu: Gpu) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """Every kind of grid's `Placement` end to end, and where each starts, by cluster size and CTAs per SM."""
    starts = np.zeros((len(gpu.cluster_capacity) + 1, 3), dtype=np.intp)
    tables: list[NDArray[np.float32]] = []
    for cluster, ctas_per_sm in itertools.product(range(1, len(starts)), (1, 2)):
        starts[cluster, ctas_per_sm] = sum(table.shape[1] for table in tables)
        tables.append(np.array(_placement(gpu, cluster, ctas_per_sm), dtype=np.float32))
    return np.concatenate(tables, axis=1), starts


def _placement(gpu: Gpu, cluster: int, ctas_per_sm: int) -> Placement:
    """For 0 clusters up to one more than the card holds."""
    c = gpu.constants
    resident = max(gpu.cluster_capacity[cluster - 1] * ctas_per_sm, 1)
    running = np.clip(np.arange(resident + 2.0), 1, resident)
    fill = running / resident
    crowded = fill > 0.5
    gpcs = gpu.sm_count / (_SMS_PER_WHOLE_GPC if cluster > 2 else SMS_PER_GPC)
    in_fullest = np.maximum((running + crowded * c.crowding * (resident - running)) / gpcs, 1)
    doubling = ~crowded * fill * (ctas_per_sm == 2)
    lone = ~crowded * (cluster == 1 and ctas_per_sm == 1)
    packed = cluster > 2 and ctas_per_sm == 2
    sharing_cost = c.doubling_dram_cost * doubling * (cluster == 1) + c.packed_cluster_dram_cost * packed
    sharers = (in_fullest - 1) * (c.neighbour_coalescing if cluster == 1 else 1)
    return Placement(
        x_sharers=sharers,
        w_sharers=sharers,
        gpc_us_per_byte=in_fullest * (1 + c.gpc_contention * fill) / (c.gpc_gb_per_s * 1e3),
        ctas_on_sm=np.where(crowded, ctas_per_sm, 1 + c.doubling_share * doubling),
        launch_us=c.launch_us + c.crowded_launch_us * crowded,
        dram_cost=1 + c.crowded_dram_cost * crowded * (1 / fill - 1) + sharing_cost,
        long_stream_dram_cost=c.half_grid_dram_cost * ~crowded + c.sparse_grid_dram_cost * lone,
        ends_cost=1 + c.shared_sm_cost * crowded * (ctas_per_sm == 2),
    )
