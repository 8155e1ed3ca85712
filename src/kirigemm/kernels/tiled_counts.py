"""Counts a tiled kernel's work. That follows from its description and the card's datasheet, with no fitted constant."""

import math
from typing import NamedTuple

from kirigemm import dtypes
from kirigemm.arithmetic import ceil_div, round_up
from kirigemm.hardware import Gpu
from kirigemm.kernels.counts import Counts, Loop, Reduction, energy_share
from kirigemm.kernels.tiled import Tiled
from kirigemm.problem import Kind

LINE_BYTES = 128

_REGISTER_GRANULE = 8
_WARPS_PER_GROUP = 4
_THREAD_READS = 4  # with no matrix instruction, 4 or 8 lanes each read an operand, and only some of those reads merge
_WIDEST_WGMMA = 256  # along its second operand; the first has a fixed height
_HARDWARE_SCALE_BLOCK = 32  # cards that multiply fp4 apply the scales of blocks up to this long themselves
_LEAST_L1_BYTES = 28 * 1024  # on NVIDIA's cards, where L1 also gets whatever shared memory is not in use
_SUM_BYTES = 4
_VECTOR_BYTES = 16


class Multiplies(NamedTuple):
    products: int
    x_elements: int
    w_elements: int


def flops_per_cycle(gpu: Gpu, kind: Kind, multiplier: str) -> float:
    return min(gpu.flops_per_cycle(dtype, kind.sparse, multiplier) for dtype in kind.multiplied)


def refusal(kernel: Tiled, kind: Kind, gpu: Gpu) -> str | None:
    """Says why the kernel cannot launch, if it cannot."""
    if kernel.smem_bytes > gpu.smem_per_cta_bytes:
        return "it needs more shared memory than a CTA can have"
    if kernel.warps * gpu.warp_size > gpu.max_threads_per_cta:
        return "it has more threads than a CTA can have"
    if not _rate(kernel, kind, gpu):
        return "the card lacks its instruction"
    return None


def counts(kernel: Tiled, kind: Kind, gpu: Gpu) -> Counts:
    """Counts the work of a kernel that can launch."""
    x_element_bytes, w_element_bytes = kind.x_bits / 8, kind.w_bits / 8
    x_bytes = kernel.block_m * kernel.block_k * x_element_bytes
    w_bytes = kernel.block_n * kernel.block_k * w_element_bytes
    registers = min(kernel.registers, _register_limit(kernel, gpu))
    work, outputs = multiplies(kernel, kind, gpu), kernel.block_m * kernel.block_n
    read_bytes = kernel.read_bytes or work.x_elements * x_element_bytes + work.w_elements * w_element_bytes
    reads = 0 if kernel.multiplier == "warpgroup" else read_bytes / (gpu.warp_size * _VECTOR_BYTES)
    load_requests = (x_bytes / kernel.x_load_bytes + w_bytes / kernel.w_load_bytes) / gpu.warp_size
    places, ctas_per_sm = min(kernel.max_ctas or gpu.sm_count, gpu.sm_count), _ctas_per_sm(kernel, registers, gpu)
    ctas_per_sm = min(ctas_per_sm, ceil_div(kernel.max_ctas, places) or ctas_per_sm)
    counted = Counts(
        loop=Loop.LIBRARY if kernel.is_library else Loop[kernel.multiplier.upper()],
        tile_m=kernel.block_m,
        tile_n=kernel.block_n,
        step_k=kernel.block_k,
        warps=kernel.warps,
        places=places,
        ctas_per_sm=ctas_per_sm,
        stages=kernel.stages,
        held_stages=1,
        multiply_cycles=2 * work.products / _rate(kernel, kind, gpu),
        operand_bytes=read_bytes,
        conflict_bytes=kernel.conflict_bytes,
        scattered_lines=kernel.scattered_lines * (1 + _evicted_share(kernel, ctas_per_sm, gpu)),
        x_run_bytes=x_bytes / (kernel.block_m if kind.x_is_k_major else kernel.block_k),
        w_run_bytes=w_bytes / (1 if kind.w_is_blocked else kernel.block_n if kind.w_is_k_major else kernel.block_k),
        energy_share=energy_share(kind),
        instructions=((kernel.instructions or reads) + _scalings(kernel, kind, gpu)) / kernel.warps,
        uncached_instructions=kernel.uncached_instructions,
        waited_share=kernel.multiplier != "warpgroup" or kernel.waits_for_multiplies,
        load_requests=load_requests,
        late_loads=kernel.late_loads or kernel.stages == 1,
        spilled_registers=kernel.registers - registers,
        repeats_rows=kernel.repeats_rows,
        exchanged_bytes=2 * outputs * _SUM_BYTES * (kernel.warps_k - 1),
        split_k=kernel.split_k,
        reduction=Reduction[kernel.reduction.upper()],
        group_m=kernel.group_m,
        chiplet_order=kernel.chiplet_order,
        least_k=kernel.least_k,
        most_units=places * ctas_per_sm if kernel.reduction == "last_wave" else math.inf,
    )
    if not kernel.uses_tma:
        return counted
    return counted._replace(load_requests=0, is_persistent=True)


def _rate(kernel: Tiled, kind: Kind, gpu: Gpu) -> float:
    if kernel.in_fp32:
        return gpu.flops_per_cycle(dtypes.FP32, multiplier="thread")
    return flops_per_cycle(gpu, kind, kernel.multiplier)


def _register_limit(kernel: Tiled, gpu: Gpu) -> int:
    threads = round_up(kernel.warps, gpu.matrix_units) * gpu.warp_size
    return min(gpu.registers_per_thread, gpu.registers_per_sm // threads // _REGISTER_GRANULE * _REGISTER_GRANULE)


def _ctas_per_sm(kernel: Tiled, registers: int, gpu: Gpu) -> int:
    warp_registers = round_up(max(registers, 1), _REGISTER_GRANULE) * gpu.warp_size
    limits = (
        gpu.registers_per_sm // gpu.matrix_units // warp_registers * gpu.matrix_units // kernel.warps,
        gpu.smem_per_sm_bytes // max(kernel.smem_bytes + gpu.smem_reserved_bytes, 1),
        gpu.max_threads_per_sm // (kernel.warps * gpu.warp_size),
        gpu.max_ctas_per_sm,
        kernel.max_ctas_per_sm or gpu.max_ctas_per_sm,
    )
    return max(min(limits), 1)


def _evicted_share(kernel: Tiled, ctas_per_sm: int, gpu: Gpu) -> float:
    """Gives the share of look-ups that miss L1, and so count twice. None does while the lines take up to half of it."""
    l1_bytes = _LEAST_L1_BYTES + gpu.smem_per_sm_bytes - ctas_per_sm * (kernel.smem_bytes + gpu.smem_reserved_bytes)
    return min(max(2 * ctas_per_sm * kernel.revisited_bytes / l1_bytes - 1, 0), 1)


def multiplies(kernel: Tiled, kind: Kind, gpu: Gpu) -> Multiplies:
    """Counts a step's multiply-adds, and the elements of x and of w that they read.

    Each warp, or each group of four, takes a patch of the tile in whole instructions. If the tile is too small for
    that, some repeat the work of others.
    """
    least_m, least_n, least_k = _instruction(kernel, kind, gpu)
    grouped = kernel.multiplier == "warpgroup"
    widest_m, widest_n = (least_m, _WIDEST_WGMMA) if least_m > least_n else (_WIDEST_WGMMA, least_n)
    reads = _THREAD_READS if kernel.multiplier == "thread" else 1
    team_warps = _WARPS_PER_GROUP if grouped else 1
    teams = max(kernel.warps // kernel.warps_k // team_warps, 1)
    depth = round_up(kernel.block_k, least_k * kernel.warps_k)

    def work(teams_m: int) -> Multiplies:
        rows = round_up(ceil_div(kernel.block_m, teams_m), least_m)
        columns = round_up(ceil_div(kernel.block_n, ceil_div(teams, teams_m)), least_n)
        # A warp keeps its operands in registers, but each of a group's instructions reads both of its own.
        x_reads, w_reads = (ceil_div(columns, widest_n), ceil_div(rows, widest_m)) if grouped else (reads, reads)
        return Multiplies(*(teams * depth * count for count in (rows * columns, rows * x_reads, columns * w_reads)))

    if kernel.warps_m:
        return work(max(kernel.warps_m // team_warps, 1))
    grids = (work(teams_m) for teams_m in range(1, teams + 1) if teams % teams_m == 0)
    return min(grids, key=lambda each: (each.products, each.x_elements + each.w_elements))


def _instruction(kernel: Tiled, kind: Kind, gpu: Gpu) -> tuple[int, int, int]:
    if all(kernel.instruction):
        return kernel.instruction
    if kernel.multiplier == "thread":
        return gpu.warp_size // 8, 8, 1
    wider = max(kind.multiplied, key=lambda dtype: dtype.bits)
    m, n, k = gpu.instructions_for(wider, kind.sparse, kernel.multiplier)[0].shape
    return (n, m, k) if kind.sparse else (m, n, k)  # only an instruction's first operand can be sparse


def scales_sums(kind: Kind, gpu: Gpu) -> bool:
    """Says whether the warps scale each block's sums: not if the tensor cores do it, or the weight is widened."""
    in_hardware = kind.scale_block <= _HARDWARE_SCALE_BLOCK and gpu.flops_per_cycle(dtypes.E2M1)
    return kind.scale_block > 0 and kind.x.bits <= 8 and not in_hardware


def _scalings(kernel: Tiled, kind: Kind, gpu: Gpu) -> float:
    """Counts the multiply-adds that scale a step's sums."""
    if not scales_sums(kind, gpu):
        return 0.0
    return kernel.block_m * kernel.block_n * kernel.block_k / kind.scale_block / gpu.warp_size
