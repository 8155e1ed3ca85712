"""Each candidate's work at a card's rates: all that can be priced before the exact sizes are known."""

import numpy as np

from kirigemm.hardware import Gpu
from kirigemm.kernels.hopper.work import Column, Work

STEP_PARTS = ("tensor cores", "shared memory", "TMA")

_MULTICAST_SPLIT_SECTOR_SHARE = 0.6  # a pair pays for the shared operand's extra sectors once


class Rates:
    """For shapes that are alike in sparsity, in their class of m and in whether their rows start on 32-byte sectors."""

    def __init__(self, gpu: Gpu, work: Work, split_load_sectors: bool, split_store_sectors: bool) -> None:
        c = gpu.constants
        splits, multicasts = work.split_k > 1, work.x_multicast * work.w_multicast > 1
        x_extra = c.split_sector_load_cost * split_load_sectors
        w_extra = 0 if work.sparse else x_extra  # compressed blocks are always aligned

        # A step, on its SM
        load_bytes = work.x_bytes * (1 + x_extra / work.x_multicast) + work.w_bytes * (1 + w_extra / work.w_multicast)
        operand_cycles = work.operand_cycles + work.sparse * work.blocks * c.metadata_cycles
        cycles = np.array([work.tensor_cycles, operand_cycles, load_bytes / c.sm_load_bytes_per_cycle])
        self.step_parts_us: Column = cycles / c.clock_mhz  # a row for each of STEP_PARTS
        self.busiest_part: list[int] = cycles.argmax(axis=0).tolist()
        self.step_us = _norm8(self.step_parts_us)
        l2_bytes = work.x_bytes / work.x_multicast + work.w_bytes / work.w_multicast
        out_of_step_us = l2_bytes / c.out_of_step_bytes_per_cycle / c.clock_mhz
        self.drift_us = work.ctas_per_sm * np.maximum(out_of_step_us - self.step_us, 0)  # more, in later waves

        # A step, to its CTA. A sparse warpgroup waits for its own multiplies; a dense one holds a stage back instead.
        self.issue_us = (c.step_cycles + work.sparse * work.tensor_cycles / work.warpgroups) / c.clock_mhz
        load_latency_us = c.load_latency_us + c.load_latency_us_per_mib * work.w_bytes / 2**20
        self.wait_us = load_latency_us / (work.stages - (not work.sparse))
        self.free_steps = work.stages / 2  # the ring's first fill does not wait for a stage to come free

        # A tile
        setup_us = multicasts * c.multicast_us + work.stages * c.barrier_setup_us
        self.prologue_us = c.launch_us + setup_us + self.step_us
        reduce_us = c.reduce_us + c.reduce_us_per_cta * work.split_k + c.reduce_ps_per_output * 1e-6 * work.outputs
        store_us = c.store_ps_per_output * 1e-6 * (1 + c.split_sector_store_cost * split_store_sectors) * work.outputs
        self.epilogue_us = np.where(splits, reduce_us, store_us) + (1 - work.swap) * c.unswapped_store_us
        stall_us = c.tile_gap_us + c.round_stall_us * work.rounds * (2 - work.defers_stores)
        self.gap_us = np.where(splits, self.prologue_us + reduce_us, stall_us)  # a later wave of split-K is new CTAs
        self.rounds_us = c.round_us * work.rounds

        # A cluster: what it loads for each element of k however its neighbours coalesce, and its energy in a step
        doublings = np.log2(work.cluster).round(3)  # rounded, so that no machine's last bit can differ
        repeat = c.repeat_share * (1 + c.repeat_share_per_doubling * doublings)
        paid = np.where(multicasts, _MULTICAST_SPLIT_SECTOR_SHARE, 1)
        x_repeat, w_repeat = repeat + paid * x_extra, repeat + paid * w_extra + c.miss_share
        self.repeated_bytes = x_repeat * work.unit_x_bytes + w_repeat * work.unit_w_bytes
        pj_per_flop = c.sparse_pj_per_flop if work.sparse else c.dense_pj_per_flop
        step_pj = 2 * work.outputs * work.step_k * pj_per_flop + l2_bytes * c.l2_pj_per_byte
        self.energy_us = work.cluster * step_pj * 1e-6 / gpu.power_limit_w


def _norm8(rows: Column) -> Column:
    norm: Column = np.sqrt(np.sqrt(np.sqrt(np.square(np.square(np.square(rows))).sum(axis=0))))
    return norm
