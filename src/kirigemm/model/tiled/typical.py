"""Kernels such as a library would have, by which the model prices the types that no family runs."""

import itertools

from kirigemm.hardware import Gpu
from kirigemm.kernels.tiled import Multiplier, Tiled
from kirigemm.model.tiled.counts import LINE_BYTES, element_bytes, flops_per_cycle
from kirigemm.problem import Kind, Limits

_SIDES = (16, 32, 64, 128, 256)
_SPLITS = (1, 2, 4, 8, 16)
_MAX_STAGES = 4
_OTHER_REGISTERS = 64  # of a thread, for all but its sums


def typical_kernels(kind: Kind, gpu: Gpu, limits: Limits) -> list[Tiled]:
    multipliers: tuple[Multiplier, ...] = ("warpgroup", "warp", "thread")
    usable = [each for each in multipliers if flops_per_cycle(gpu, kind, each)]
    x_bytes, w_bytes = element_bytes(kind)
    kernels = []
    for multiplier, rows, columns, lines in itertools.product(usable, _SIDES, _SIDES, (1, 2)):
        if multiplier != usable[0] and (limits.batch_invariant or multiplier == "thread"):
            continue
        block_k = lines * LINE_BYTES * 8 // (8 if kind.x.bits == 6 else kind.x.bits)
        stage_bytes = round(block_k * (rows * x_bytes + columns * w_bytes))
        stages = max(min(gpu.smem_per_cta_bytes // stage_bytes, _MAX_STAGES), 1)
        warps = 4 if rows * columns <= 128 * 128 else 8
        registers = rows * columns * max(kind.x.bits // 32, 1) // (warps * gpu.warp_size) + _OTHER_REGISTERS
        kernel = Tiled(rows, columns, block_k, warps, stages, stages * stage_bytes, registers, multiplier)
        kernel = kernel._replace(group_m=0, chiplet_order=True, max_ctas=limits.sm_budget or 0)
        splits = _SPLITS if rows * columns <= 128 * 128 and not limits.batch_invariant else (1,)
        kernels += [kernel._replace(split_k=split) for split in splits]
    return kernels
