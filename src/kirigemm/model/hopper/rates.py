"""Each candidate's work at a card's rates: all that can be priced before the exact sizes are known."""

import numpy as np

from kirigemm import dtypes
from kirigemm.hardware import Gpu
from kirigemm.kernels.hopper.work import Column, Work

STEP_PARTS = ("tensor cores", "shared memory", "TMA")

_MULTICAST_SPLIT_SECTOR_SHARE = 0.6  # a pair pays for the shared operand's extra sectors once


class Rates:
    """For shapes that are alike in kind, in their class of m and in how their lines are aligned."""

    def __init__(self, gpu: Gpu, work: Work, split_load_sectors: bool, store_alignment_bytes: int) -> None:
        c, kind = gpu.constants, work.kind
        splits, multicasts = work.split_k > 1, work.x_multicast * work.w_multicast > 1
        x_extra = c.split_sector_load_cost * split_load_sectors
        w_extra = 0 if kind.sparse else x_extra  # compressed blocks are always aligned

        # A step, on its SM
        load_bytes = work.x_bytes * (1 + x_extra / work.x_multicast) + work.w_bytes * (1 + w_extra / work.w_multicast)
        operand_cycles = work.operand_cycles + kind.sparse * work.slab_blocks * c.metadata_cycles
        tensor_cycles = work.tensor_cycles + c.promotion_stall_share * work.promoted_registers * work.warpgroups
        line_cycles = work.short_lines * c.short_line_cycles + work.cut_lines * c.cut_line_cycles
        cycles = np.array([tensor_cycles, operand_cycles, load_bytes / c.sm_load_bytes_per_cycle + line_cycles])
        self.step_parts_us: Column = cycles / c.clock_mhz  # a row for each of STEP_PARTS
        self.busiest_part: list[int] = cycles.argmax(axis=0).tolist()
        largest = (kind.out.bits == 16) * (1 - work.defers_stores)
        self.step_us = _norm8(self.step_parts_us) * (1 + c.largest_tile_cost * largest)
        l2_bytes = work.x_bytes / work.x_multicast + work.w_bytes / work.w_multicast
        out_of_step_us = l2_bytes / c.out_of_step_bytes_per_cycle / c.clock_mhz
        self.drift_us = work.ctas_per_sm * np.maximum(out_of_step_us - self.step_us, 0)  # more, in later waves

        # A step, to its CTA. Either a warpgroup waits for its own multiplies, or it holds a stage back.
        promoting_cycles = c.cycles_per_promoted_register * work.promoted_registers
        step_cycles = c.step_cycles + kind.sparse * c.sparse_step_cycles
        issue_cycles = step_cycles + work.waits * work.tensor_cycles / work.warpgroups + promoting_cycles
        self.issue_us = issue_cycles / c.clock_mhz
        self.wait_us = c.load_latency_us / (work.stages - (not work.waits))
        self.free_steps = work.stages / 2  # the ring's first fill does not wait for a stage to come free

        # A tile
        self.prologue_us = multicasts * c.multicast_us + self.step_us  # after the launch
        reduce_ps = c.reduce_ps_per_output * (1 + c.reduce_cost_per_cta * work.split_k) * work.outputs
        reduce_us = c.reduce_us + c.reduce_us_per_cta * work.split_k + reduce_ps * 1e-6
        if kind.out.bits == 16:
            unaligned = store_alignment_bytes < 16  # such an output is written element by element
            sectors = 1 + c.split_sector_store_cost * (store_alignment_bytes < 32)
            copy_us = unaligned * c.unaligned_ps_per_output * 1e-6 * work.outputs
            store_us = c.store_ps_per_output * 1e-6 * sectors * work.outputs + (1 - work.swap) * c.unswapped_store_us
            stall_us = np.where(work.defers_stores, c.round_stall_us, c.prompt_round_stall_us) * work.rounds + copy_us
            stall_us += c.buffer_wait_us * (work.rounds - work.buffers)
            store_us += copy_us
            self.rounds_us = c.round_us * work.rounds + copy_us
        else:
            ps_per_output = np.where(work.swap, c.swapped_direct_ps_per_output, c.direct_ps_per_output)
            store_us = stall_us = self.rounds_us = ps_per_output * 1e-6 * work.outputs
        self.epilogue_us = np.where(splits, reduce_us + (1 - work.swap) * c.unswapped_store_us, store_us)
        new_ctas_us = c.launch_us + c.split_wave_us + self.prologue_us + reduce_us  # as in a later wave of split-K
        self.gap_us = np.where(splits, new_ctas_us, c.tile_gap_us / (work.stages - 2) + stall_us)

        # A cluster: what it loads for each element of k however its neighbours coalesce, and its energy in a step
        doublings = np.log2(work.cluster).round(3)  # rounded, so that no machine's last bit can differ
        repeat = c.repeat_share * (1 + c.repeat_share_per_doubling * doublings)
        paid = np.where(multicasts, _MULTICAST_SPLIT_SECTOR_SHARE, 1)
        x_repeat, w_repeat = repeat + paid * x_extra, repeat + paid * w_extra + c.miss_share
        self.repeated_bytes = x_repeat * work.unit_x_bytes + w_repeat * work.unit_w_bytes
        shares = {dtypes.INT8: c.int8_energy, dtypes.TF32: c.tf32_energy, **dict.fromkeys(dtypes.FP8, c.fp8_energy)}
        pj_per_flop = (c.sparse_pj_per_flop if kind.sparse else c.dense_pj_per_flop) * shares.get(kind.x, 1)
        step_pj = 2 * work.outputs * work.step_k * pj_per_flop + l2_bytes * c.l2_pj_per_byte
        self.energy_us = work.cluster * step_pj * 1e-6 / gpu.power_limit_w


def _norm8(rows: Column) -> Column:
    norm: Column = np.sqrt(np.sqrt(np.sqrt(np.square(np.square(np.square(rows))).sum(axis=0))))
    return norm
