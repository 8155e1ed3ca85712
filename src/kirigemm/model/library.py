"""Prices what a good vendor library would take for a product, on any card, by the kernels that one typically has."""

import functools
import itertools
from collections.abc import Iterator

from kirigemm.hardware import Gpu
from kirigemm.kernels.tiled import Multiplier, Tiled
from kirigemm.kernels.tiled_counts import LINE_BYTES, flops_per_cycle, scales_sums
from kirigemm.model.choice import Choice
from kirigemm.model.menu import Menu
from kirigemm.model.pricing import OperandTypes, copy_us
from kirigemm.problem import Kind, Limits, Problem

_SIDES = (16, 32, 64, 96, 128, 192, 256)
_SPLITS = (1, 2, 4, 8, 16)
_MAX_STAGES = {False: 4, True: 12}  # without TMA, and with it
_BLACKWELL_ROWS = 128
_MOST_SCALED_OUTPUTS = 128 * 128  # of a tile whose warps hold a block's sums, the scaled ones and their operands
_CAST_COLUMNS = 1024  # of a row, for each round trip of the kernel that quantises it
_OTHER_REGISTERS = 64  # of a thread, for all but its sums


def library_choice(problem: Problem, gpu: Gpu) -> Choice:
    """Prices typical kernels that use the card's fastest instructions. It leaves out any cast of x."""
    return library_menu(problem.kind, gpu, Limits()).best(problem)


def cast_us(problem: Problem, gpu: Gpu) -> float:
    """Prices the kernel that quantises x from 16 bits, which an x of 16 bits or more does without."""
    bits = problem.kind.x.bits
    if bits >= 16:
        return 0.0
    trips = 0 if problem.scale_block else problem.k // _CAST_COLUMNS  # one CTA walks a row that shares one scale
    return (
        copy_us(problem.batch * problem.m * problem.k * (16 + bits) / 16, gpu)
        + trips * gpu.constants["load_latency_us"]
    )


@functools.lru_cache(maxsize=256)
def library_menu(kind: Kind, gpu: Gpu, limits: Limits) -> Menu:
    operands = OperandTypes.of(kind, gpu)
    return Menu.of_tiled(gpu, kind, operands, ((kernel, kernel) for kernel in _typical_kernels(kind, gpu, limits)))


def _typical_kernels(kind: Kind, gpu: Gpu, limits: Limits) -> Iterator[Tiled]:
    multipliers: tuple[Multiplier, ...] = ("warpgroup", "warp", "thread")
    multiplier = next(each for each in multipliers if flops_per_cycle(gpu, kind, each))
    for rows, columns, lines in itertools.product(_SIDES, _SIDES, (1, 2)):
        if multiplier == "warp" and scales_sums(kind, gpu) and rows * columns > _MOST_SCALED_OUTPUTS:
            continue
        block_k = lines * LINE_BYTES * 8 // (8 if kind.x.bits == 6 else kind.x.bits)
        stage_bytes = round(block_k * (rows * kind.x_bits + columns * kind.w_bits) / 8)
        buffers = max(min(gpu.smem_per_cta_bytes // stage_bytes, _MAX_STAGES[multiplier == "warpgroup"]), 1)
        if gpu.vendor == "amd":  # whose loads pass through registers, so that more buffers gain little
            buffers = min(buffers, 2)
        # Operands that are multiplied from registers have one more stage there.
        stages = buffers if multiplier == "warpgroup" else min(buffers + 1, _MAX_STAGES[False])
        warps = 4 if rows * columns <= 128 * 128 else 8
        registers = rows * columns * max(kind.x.bits // 32, 1) // (warps * gpu.warp_size) + _OTHER_REGISTERS
        kernel = Tiled(rows, columns, block_k, warps, stages, buffers * stage_bytes, registers, multiplier)
        kernel = kernel._replace(is_library=True, group_m=0, chiplet_order=True, max_ctas=limits.sm_budget or 0)
        if multiplier == "warpgroup":
            kernel = _with_tma(kernel, kind, gpu)
        splits = _SPLITS if rows * columns <= 128 * 128 and not limits.batch_invariant else (1,)
        yield from (kernel._replace(split_k=split) for split in splits)


def _with_tma(kernel: Tiled, kind: Kind, gpu: Gpu) -> Tiled:
    """Few tokens go along the instruction's narrow side. Blackwell's is twice as tall, and sums in tensor memory."""
    tall, narrow, depth = gpu.instructions_for(kind.x, kind.sparse, "warpgroup")[0].shape
    if gpu.arch != "sm_90" and max(kernel.block_m, kernel.block_n) >= _BLACKWELL_ROWS:
        tall, kernel = _BLACKWELL_ROWS, kernel._replace(warps=4, registers=_OTHER_REGISTERS)
    swaps = kind.sparse or kernel.block_m < tall
    instruction = (narrow, tall, depth) if swaps else (tall, narrow, depth)
    return kernel._replace(instruction=instruction, uses_tma=True, max_ctas_per_sm=1)
