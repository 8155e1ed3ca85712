"""Each kernel's counts at a card's rates: all that can be priced before the sizes are known."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kirigemm.hardware import Gpu
from kirigemm.kernels.tiled import Tiled
from kirigemm.model.tiled.counts import LINE_BYTES, SECTOR_BYTES, Counts, counts
from kirigemm.problem import Kind

Array = NDArray[np.floating]

PARTIAL_SUM_BYTES = 4


class Table:
    """The fields of `Tiled` and of `Counts`, each as an array over kernels."""

    def __init__(self, kernels: Sequence[Tiled], kind: Kind, gpu: Gpu) -> None:
        counted = [counts(kernel, kind, gpu) for kernel in kernels]
        for names, rows in ((Tiled._fields, kernels), (Counts._fields, counted)):
            for place, name in enumerate(names):
                setattr(self, name, np.array([row[place] for row in rows]))

    def __getattr__(self, name: str) -> Array:  # for the type checker
        raise AttributeError(name)


class Rates(NamedTuple):
    """One value for each kernel."""

    block_m: Array
    block_n: Array
    depth: Array  # of k that one step of every CTA in a split covers
    split_k: Array
    group_m: Array
    row_stride: Array  # between the rows of tiles that one chiplet gets
    column_stride: Array
    max_sms: Array
    ctas_per_sm: Array
    tensor_us: Array  # of a step
    smem_us: Array
    load_us: Array
    busy_us: Array  # how long a step keeps the SM from other CTAs
    alone_us: Array  # how long a step takes a CTA that has the SM to itself
    prologue_us: Array
    epilogue_us: Array
    store_us: Array
    x_waste: Array  # bytes moved for each one used
    w_waste: Array
    x_split_waste: Array  # more, if rows do not start on sectors
    w_split_waste: Array
    stored_bytes: Array  # for each output
    reduce_us: Array
    reduce_bytes: Array  # for each output


def rates(t: Table, kind: Kind, gpu: Gpu) -> Rates:
    c = gpu.tiled
    cycle_us = 1 / (gpu.clock_mhz * c.clock_share)
    x_waste, w_waste = (np.maximum(SECTOR_BYTES / run, 1) for run in (t.x_run_bytes, t.w_run_bytes))
    loaded = t.x_bytes + t.w_bytes
    lines = t.x_bytes * np.maximum(LINE_BYTES / t.x_run_bytes, 1) + t.w_bytes * np.maximum(
        LINE_BYTES / t.w_run_bytes, 1
    )

    tensor = t.tensor_cycles / c.tensor_share
    smem = (t.operand_bytes + loaded) / gpu.smem_bytes_per_cycle
    load = np.maximum(
        (loaded + c.split_line_cost * (lines - loaded)) / c.load_bytes_per_cycle, t.load_requests * c.request_cycles
    )
    spill = t.spilled_registers * t.warps * c.spill_cycles
    busy = norm4(tensor, smem, load) + spill
    serial = (t.multiplier != "warpgroup") * c.serial_smem_share * smem
    work = norm4(tensor * np.maximum(gpu.matrix_units / t.warps, 1), smem, load) + spill + serial + c.step_cycles
    work_us = work * cycle_us
    alone_us = np.where(
        t.stages > 1, norm4(work_us, c.load_latency_us / np.maximum(t.stages - 1, 1)), work_us + c.load_latency_us
    )

    splits, out_bytes = t.split_k > 1, kind.out.bits / 8
    stored_bytes = np.where(splits, max(PARTIAL_SUM_BYTES, out_bytes), out_bytes)
    store_us = (
        t.block_m
        * t.block_n
        * stored_bytes
        / c.store_bytes_per_cycle
        * cycle_us
        * np.sqrt(16 / np.minimum(t.store_bytes, 16))
    )
    gather_us = t.block_m * t.block_n * stored_bytes * t.split_k / c.load_bytes_per_cycle * cycle_us
    reduce_us = np.where(t.reduction == "last", 2 * c.load_latency_us + gather_us, c.launch_us)

    max_sms = np.where(t.max_ctas > 0, np.minimum(t.max_ctas, gpu.sm_count), gpu.sm_count)
    ctas_per_sm = np.where(t.max_ctas > 0, np.minimum(t.ctas_per_sm, np.ceil(t.max_ctas / max_sms)), t.ctas_per_sm)
    square = np.ceil(np.sqrt(gpu.max_threads_per_sm / 32 * t.block_n / t.block_m))
    group_m = np.where(t.group_m > 0, t.group_m, square)
    row_stride = np.where(t.chiplet_order, 1, np.gcd(group_m.astype(int), gpu.chiplets))
    return Rates(
        block_m=t.block_m,
        block_n=t.block_n,
        depth=t.block_k * t.split_k,
        split_k=t.split_k,
        group_m=group_m,
        row_stride=row_stride,
        column_stride=np.where(t.chiplet_order, 1, gpu.chiplets / row_stride),
        max_sms=max_sms,
        ctas_per_sm=ctas_per_sm,
        tensor_us=tensor * cycle_us,
        smem_us=(smem + spill) * cycle_us,
        load_us=load * cycle_us,
        busy_us=busy * cycle_us,
        alone_us=alone_us,
        prologue_us=c.tile_cycles * cycle_us + (t.stages > 1) * c.load_latency_us,
        epilogue_us=store_us,
        store_us=store_us,
        x_waste=x_waste,
        w_waste=w_waste,
        x_split_waste=SECTOR_BYTES / t.x_run_bytes,
        w_split_waste=SECTOR_BYTES / t.w_run_bytes,
        stored_bytes=stored_bytes * t.split_k,
        reduce_us=splits * reduce_us,
        reduce_bytes=splits * (t.reduction == "kernel") * (stored_bytes * t.split_k + out_bytes),
    )


def norm4(*terms: Array) -> Array:
    """Near the largest when one dominates, and more when they balance and so get in each other's way."""
    total: Array = np.sqrt(np.sqrt(sum(np.square(np.square(term)) for term in terms)))
    return total
