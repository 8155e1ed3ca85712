"""Each kernel's counts at a card's rates: all that can be priced before the sizes are known."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy import maximum, minimum, where
from numpy.typing import NDArray

from kirigemm.hardware import Gpu
from kirigemm.kernels.tiled import Tiled
from kirigemm.model.tiled.counts import LINE_BYTES, Counts, counts
from kirigemm.problem import Kind

Array = NDArray[np.floating]

_PARTIAL_SUM_BYTES = 4
# The card's own numbers would be more exact, but would make a larger card slower on some shapes.
_USUAL_SMS = 128
_USUAL_PATCH_TILES = 64  # that share an L2 at one time


class Table:
    """The fields of `Tiled` and of `Counts`, each as an array over kernels."""

    def __init__(self, kernels: Sequence[Tiled], kind: Kind, gpu: Gpu) -> None:
        counted = [counts(kernel, kind, gpu) for kernel in kernels]
        for names, rows in ((Tiled._fields, kernels), (Counts._fields, counted)):
            for place, name in enumerate(names):
                setattr(self, name, np.array([row[place] for row in rows]))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Array: ...


class Rates(NamedTuple):
    """One value for each kernel."""

    one: Array  # NumPy compares with an array more quickly than with a number

    # The grid
    block_m: Array
    block_n: Array
    depth: Array  # of k, in one step of all the CTAs of a split
    split_k: Array
    max_sms: Array
    ctas_per_sm: Array
    running: Array  # CTAs, when the card is full
    first_wave: Array
    group_m: Array
    row_stride: Array  # between the rows of tiles that one chiplet gets
    column_stride: Array

    # A step
    tensor_us: Array
    smem_us: Array
    load_us: Array
    work_us: Array  # with no wait for loads
    alone_us: Array  # for a CTA that has the SM to itself
    busy_us: Array  # for which it keeps the SM from other CTAs
    energy_us: Array  # at the power limit

    # A step's loads from L2. A run is what a tile has of one line of its matrix.
    x_run_bytes: Array  # at most a cache line
    w_run_bytes: Array
    x_runs: Array
    w_runs: Array
    x_line_bytes: Array  # in whole cache lines, if the runs start on them
    w_line_bytes: Array
    hot_rows: Array
    x_row_share: Array  # of a tile, that each row of x fills
    w_row_share: Array

    # A tile
    prologue_us: Array
    epilogue_us: Array
    ends_us: Array  # both
    ends_busy_us: Array
    stored_bytes: Array  # for each output
    reduce_us: Array
    reduce_us_per_output: Array


def rates(t: Table, kind: Kind, gpu: Gpu) -> Rates:
    c, cycle_us, grouped = gpu.tiled, 1 / gpu.clock_mhz, t.multiplier == "warpgroup"
    x_runs, w_runs = t.x_bytes / t.x_run_bytes, t.w_bytes / t.w_run_bytes
    x_line_bytes, w_line_bytes = maximum(t.x_bytes, x_runs * LINE_BYTES), maximum(t.w_bytes, w_runs * LINE_BYTES)
    loaded_bytes = t.x_bytes + t.w_bytes

    # A step, in cycles
    stall = c.operand_stall_share * t.operand_bytes / gpu.smem_bytes_per_cycle
    tensor = where(grouped, t.tensor_cycles, t.tensor_cycles / c.tensor_share + stall)
    smem = (t.operand_bytes + loaded_bytes) / gpu.smem_bytes_per_cycle
    arrival = (loaded_bytes + c.part_line_cost * (x_line_bytes + w_line_bytes - loaded_bytes)) / c.load_bytes_per_cycle
    load = maximum(arrival, t.load_requests * c.request_cycles)
    spill = t.spilled_registers * t.warps * c.spill_cycles
    own_tensor = tensor * maximum(gpu.matrix_units / t.warps, 1)  # too few warps leave units idle
    work = spill + where(
        grouped,
        where(t.waits_for_multiplies, _norm8(tensor, smem) + load, _norm8(tensor, smem, load)),
        _norm8(own_tensor, smem, load) + c.barrier_cycles + c.issue_cycles * t.load_requests / t.warps,
    )
    work_us, fetch_us = work * cycle_us, c.load_latency_us + arrival * cycle_us
    ahead_us = (fetch_us + c.held_share * work_us) / maximum(t.stages - 1, 1)

    # A tile
    outputs, splits, out_bytes = t.block_m * t.block_n, t.split_k > 1, kind.out.bits / 8
    sum_bytes = max(_PARTIAL_SUM_BYTES, out_bytes)
    stored_bytes = where(splits, sum_bytes, out_bytes)
    store_cycles_per_byte = maximum(1 / c.store_bytes_per_cycle, c.request_cycles / (t.store_bytes * gpu.warp_size))
    exchanged_bytes = 2 * sum_bytes * (t.warps_k - 1)
    epilogue_us = (
        outputs * (stored_bytes * store_cycles_per_byte + exchanged_bytes / gpu.smem_bytes_per_cycle) * cycle_us
    )
    prologue_us = (c.tile_cycles + (t.stages - 1) * load) * cycle_us + (t.stages > 1) * fetch_us
    gather_us = 2 * c.load_latency_us + outputs * sum_bytes * t.split_k / c.load_bytes_per_cycle * cycle_us
    second_kernel_us = c.launch_us + c.tile_cycles * cycle_us + (t.reduction == "kernel") * c.load_latency_us
    # An atomic addition reads what it writes; a second kernel reads it later.
    reduce_bytes = splits * (t.reduction != "last") * (sum_bytes * t.split_k + out_bytes)

    # The grid
    persistent = t.max_ctas > 0
    max_sms = where(persistent, minimum(t.max_ctas, gpu.sm_count), gpu.sm_count)
    ctas_per_sm = where(persistent, minimum(t.ctas_per_sm, np.ceil(t.max_ctas / max_sms)), t.ctas_per_sm)
    group_m = where(t.group_m > 0, t.group_m, np.ceil(np.sqrt(_USUAL_PATCH_TILES * t.block_n / t.block_m)))
    row_stride = where(t.chiplet_order, 1, np.gcd(group_m.astype(int), gpu.chiplets))
    pj_per_product = 2 * c.pj_per_flop * kind.x.bits / 16 / (1 + kind.sparse)
    return Rates(
        one=np.ones_like(t.block_m),
        block_m=t.block_m,
        block_n=t.block_n,
        depth=t.block_k * t.split_k,
        split_k=t.split_k,
        max_sms=max_sms,
        ctas_per_sm=ctas_per_sm,
        running=max_sms * ctas_per_sm,
        first_wave=_USUAL_SMS * ctas_per_sm,
        group_m=group_m,
        row_stride=row_stride,
        column_stride=where(t.chiplet_order, 1, gpu.chiplets / row_stride),
        tensor_us=tensor * cycle_us,
        smem_us=(smem + spill) * cycle_us,
        load_us=load * cycle_us,
        work_us=work_us,
        alone_us=where(t.stages > 1, _norm8(work_us, ahead_us), work_us + fetch_us),
        busy_us=(_norm8(tensor, smem, load) + spill) * cycle_us,
        energy_us=outputs * t.block_k * pj_per_product * 1e-6 / gpu.power_limit_w,
        x_run_bytes=minimum(t.x_run_bytes, LINE_BYTES),
        w_run_bytes=minimum(t.w_run_bytes, LINE_BYTES),
        x_runs=x_runs,
        w_runs=w_runs,
        x_line_bytes=x_line_bytes,
        w_line_bytes=w_line_bytes,
        hot_rows=t.repeats_rows * c.hot_rows,
        x_row_share=where(t.repeats_rows, 1 + c.hot_rows, 1 / t.block_m),
        w_row_share=where(t.repeats_rows, 1, 1 / t.block_n),
        prologue_us=prologue_us,
        epilogue_us=epilogue_us,
        ends_us=prologue_us + epilogue_us,
        ends_busy_us=c.tile_busy_share * (c.tile_cycles * cycle_us + epilogue_us),
        stored_bytes=stored_bytes * t.split_k,
        reduce_us=where(splits, where(t.reduction == "last", gather_us, second_kernel_us), 0),
        reduce_us_per_output=reduce_bytes / (gpu.l2_gb_per_s * 1e3),
    )


def _norm8(*terms: Array) -> Array:
    norm: Array = np.sqrt(np.sqrt(np.sqrt(sum(np.square(np.square(np.square(term, dtype=float))) for term in terms))))
    return norm
