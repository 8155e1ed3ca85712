"""This module works out, with no Triton installed, what Triton 3.6 makes of a tiled config on each architecture.

benchmarks/triton_resources.py holds these rules against the compiler.
"""

import functools
import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

from kirigemm import dtypes
from kirigemm.hardware import Gpu
from kirigemm.kernels.tiled import Multiplier, Reduction, Tiled
from kirigemm.kernels.tiled_counts import multiplies
from kirigemm.kernels.triton.config import TritonConfig
from kirigemm.kernels.triton.operands import VECTOR_BYTES, StagedTile, reads, thread_reads
from kirigemm.problem import Kind

DIVISOR = 16  # Triton compiles a kernel apart for integer arguments that are multiples of this
_LEAST_PIPELINED_BYTES = 4  # a narrower load is not issued ahead
_CACHED_INSTRUCTIONS = 2048  # an SM's 32 KiB hold so many, and a longer loop misses on every one
_LOOP_INSTRUCTIONS = 32  # that a warp issues in each step for its counters, stages and barriers
_LOAD_INSTRUCTIONS = 4  # for each load, with its address and mask
_TENSOR_MEMORY_COLUMNS = 512  # Blackwell's, of 128 sums each


class Alignment(NamedTuple):
    """Says whether the compiler knows that the lines of x, w and the output come in whole vectors."""

    x: bool = True
    w: bool = True
    out: bool = True

    @classmethod
    def of(cls, m: int, n: int, k: int, kind: Kind) -> "Alignment":
        """Gives the alignment for operands with no padding, and a row-major output."""
        lines = (k if kind.x_is_k_major else m, k if kind.w_is_k_major else n, n)
        return cls(*(line % DIVISOR == 0 for line in lines))


ALIGNED = Alignment()


def refusal(config: TritonConfig, kind: Kind, gpu: Gpu) -> str | None:
    """Says why a config does not compile or load, but for its shared memory and threads, which the model checks."""
    least_k = 32 if kind.x.bits <= 8 else 16
    if gpu.vendor == "nvidia" and config.block_k < least_k:
        return f"Triton needs a block_k of at least {least_k} for {kind.x} on NVIDIA cards"
    if max(config.block_m, config.block_n) * max(min(config.block_m, config.block_n), config.block_k) > 2**20:
        return "a Triton tensor has at most 2^20 elements"
    if _multiplier(config, kind, gpu) != "warpgroup":
        return None
    if gpu.arch == "sm_100":
        fits = config.block_m * config.block_n <= 128 * _TENSOR_MEMORY_COLUMNS
        return None if fits else "its sums do not fit in tensor memory"
    # The sums of one wgmma cannot spill.
    columns = min(config.block_n // max(16 * config.num_warps // config.block_m, 1), 256)
    fits = columns // 2 < gpu.registers_per_sm // (config.num_warps * gpu.warp_size)
    return None if fits else f"with {config.num_warps} warps, a thread has too few registers for one wgmma"


def tiled(
    config: TritonConfig,
    kind: Kind,
    gpu: Gpu,
    alignment: Alignment = ALIGNED,
    *,
    instruction_rows: int = 0,
    reduction: Reduction = "kernel",
    mma_sync: bool = False,
    masks_edges: bool = False,
) -> Tiled:
    """Describes a config to the model.

    `instruction_rows` is AMD's `matrix_instr_nonkdim`, and `mma_sync` is as if DISABLE_MMA_V3 were set.

    Without `masks_edges`, an edge tile takes its rows modulo m, as the tutorial's and Inductor's do.
    """
    multiplier = _multiplier(config, kind, gpu)
    if mma_sync and multiplier == "warpgroup":
        multiplier = "warp"
    instruction = _instruction(config, kind, gpu, multiplier, instruction_rows)
    warps_m = _warps_m(config, gpu, multiplier, instruction)
    threads = config.num_warps * gpu.warp_size

    is_nvidia = gpu.vendor == "nvidia"

    def operand(rows: int, bits: int, k_major: bool, aligned: bool) -> StagedTile:
        most = min(rows * config.block_k // threads, config.block_k if k_major else rows, 8 * VECTOR_BYTES // bits)
        vector = max(most, 1) if aligned else 1
        turned = gpu.arch == "sm_90" and multiplier == "warpgroup" and bits != 16 and not k_major
        wide = (1 if turned else vector) * bits >= 8 * _LEAST_PIPELINED_BYTES
        wide |= not is_nvidia and gpu.arch not in ("gfx90a", "gfx942")
        return StagedTile(rows, config.block_k, bits, k_major, vector, turned, False, config.num_stages > 1 and wide)

    x = operand(config.block_m, kind.x.bits, kind.x_is_k_major, alignment.x)
    w = operand(config.block_n, kind.w.bits, kind.w_is_k_major, alignment.w)
    # Columns taken modulo an n that is no multiple of 16 are not known to be neighbours.
    w = w._replace(is_scattered=is_nvidia and not (alignment.w or kind.w_is_k_major or masks_edges))
    late = not (x.is_pipelined and w.is_pipelined)
    kernel = Tiled(
        config.block_m,
        config.block_n,
        config.block_k,
        config.num_warps,
        stages=1 if late else config.num_stages,
        smem_bytes=max(
            _loop_smem_bytes(config, gpu, multiplier, x, w), _store_smem_bytes(config, kind, gpu, multiplier)
        ),
        registers=_registers(config, kind, gpu, multiplier, warps_m, x, w),
        multiplier=multiplier,
        warps_m=warps_m,
        instruction=instruction,
        split_k=config.split_k,
        reduction=reduction,
        group_m=config.group_m,
        x_load_bytes=x.load_bytes,
        w_load_bytes=w.load_bytes,
        # Only NVIDIA's pipelined loads bypass L1.
        repeats_rows=not masks_edges and x.is_pipelined and is_nvidia,
        waits_for_multiplies=multiplier == "warpgroup" and (late or _is_serialised(config, kind, gpu, alignment)),
        max_ctas=config.max_programs or 0,
        late_loads=late,
    )
    if not is_nvidia:
        return kernel
    if multiplier == "thread":
        read = [thread_reads(x, w, config.num_warps)]
        bookkeeping = _LOOP_INSTRUCTIONS * config.num_warps + _LOAD_INSTRUCTIONS * (x.loads + w.loads)
    else:
        work, bookkeeping = multiplies(kernel, kind, gpu), 0  # which passes behind the tensor cores
        pairs = ((x, work.x_elements), (w, work.w_elements))
        read = [reads(each, multiplier, count, kind.x in dtypes.FP8) for each, count in pairs]
    instructions = sum(each.instructions for each in read) + x.stores + w.stores + bookkeeping
    multiply_adds = config.block_m * config.block_n * config.block_k / gpu.warp_size * (multiplier == "thread")
    unrolled = (instructions + multiply_adds) / config.num_warps
    return kernel._replace(
        read_bytes=sum(each.size_bytes for each in read),
        conflict_bytes=x.conflict_bytes + w.conflict_bytes,
        scattered_lines=x.scattered_lines + w.scattered_lines,
        revisited_bytes=w.revisited_bytes * (not w.is_pipelined),
        late_loads=late and _round_trips(config, x),
        instructions=instructions,
        uncached_instructions=unrolled * (unrolled > _CACHED_INSTRUCTIONS),
    )


def _round_trips(config: TritonConfig, x: StagedTile) -> float:
    """Counts the latencies that a step waits for in turn, on an NVIDIA card, when it has loads that are not ahead."""
    if config.num_stages == 2 and x.is_pipelined:
        return 2  # x's copy is issued as a step ends, and the next waits for it before loading w
    if config.num_stages == 1 and x.load_bytes >= _LEAST_PIPELINED_BYTES:
        return 1.7  # the mean over compiled kernels, since ptxas often issues some loads only once others are stored
    return 1


def _multiplier(config: TritonConfig, kind: Kind, gpu: Gpu) -> Multiplier:
    if not gpu.instructions_for(kind.x) or (gpu.vendor == "amd" and min(config.block_m, config.block_n) < 4):
        return "thread"
    if not gpu.instructions_for(kind.x, multiplier="warpgroup") or config.block_m < 64 or config.num_warps < 4:
        return "warp"
    if gpu.arch == "sm_90":
        return "warpgroup" if config.block_n >= 16 else "warp"
    return "warpgroup" if config.block_n >= 16 and config.num_warps <= 8 and kind.x is not dtypes.INT8 else "warp"


def _is_serialised(config: TritonConfig, kind: Kind, gpu: Gpu, alignment: Alignment) -> bool:
    """Says whether each wgmma is waited for: Triton does so for integers, and ptxas (as its C7515) for these tiles."""
    stores_whole_rows = alignment.out and config.block_n * kind.out.bits == 8 * VECTOR_BYTES * gpu.warp_size
    is_read_as_loaded = kind.w_is_k_major and (kind.x_is_k_major or kind.x.bits == 16)
    is_wide = stores_whole_rows and is_read_as_loaded and config.num_warps >= 8
    return gpu.arch == "sm_90" and (is_wide or kind.x is dtypes.INT8)


def _instruction(config: TritonConfig, kind: Kind, gpu: Gpu, multiplier: Multiplier, rows: int) -> tuple[int, int, int]:
    """Gives the matrix instruction: on AMD cards, the widest that the tile holds.

    NVIDIA's have one shape for each multiplier.
    """
    if gpu.vendor == "nvidia" or multiplier == "thread":
        return 0, 0, 0
    widest = rows or min(config.block_m, config.block_n)
    shapes = [each.shape for each in gpu.instructions_for(kind.x)]
    return max(
        shapes, key=lambda shape: (shape[0] <= widest, shape[2] <= config.block_k, shape[0] * (shape[0] <= widest))
    )


def _warps_m(config: TritonConfig, gpu: Gpu, multiplier: Multiplier, instruction: tuple[int, int, int]) -> int:
    """Warps are dealt out by doubling. Those for which the tile has no room repeat the work of others."""
    if multiplier == "thread":
        return 0
    if multiplier == "warpgroup":
        return min(config.num_warps, config.block_m // 16)
    rows, columns = instruction[:2] if gpu.vendor == "amd" else (16, 8)
    down, across = max(config.block_m // rows, 1), max(config.block_n // columns, 1)
    warps_m = warps_n = 1
    while warps_m * warps_n < config.num_warps:
        if gpu.vendor == "amd":
            taller = down // 2 // warps_m >= across // warps_n and warps_m < down
        else:
            taller = max(down // warps_m, 1) >= across // warps_n
        warps_m, warps_n = (2 * warps_m, warps_n) if taller else (warps_m, 2 * warps_n)
    return warps_n if gpu.vendor == "amd" and warps_n > across else warps_m


def _loop_smem_bytes(config: TritonConfig, gpu: Gpu, multiplier: Multiplier, *operands: StagedTile) -> int:
    pipelined = any(each.is_pipelined for each in operands)
    if gpu.vendor == "amd" and not pipelined:
        return max(each.size_bytes for each in operands)  # they pass through one buffer in turn
    if gpu.arch == "gfx950" and _copies_asynchronously():
        # No stage ends in registers. Lines that are copied straight to shared memory are padded, not swizzled.
        padding_bytes = sum(
            each.size_bytes // (32 if each.is_k_major else 16)
            for each in operands
            if each.load_bytes >= _LEAST_PIPELINED_BYTES
        )
        return config.num_stages * (sum(each.size_bytes for each in operands) + padding_bytes)
    # Tensor cores that read shared memory hold a buffer while they multiply; other stages end in registers.
    buffers = config.num_stages - (multiplier != "warpgroup")
    blackwell = gpu.arch == "sm_100" and multiplier == "warpgroup"
    late_buffers = 2 if blackwell and pipelined else 1
    barrier_bytes = 8 * late_buffers * blackwell
    return sum(each.size_bytes * (buffers if each.is_pipelined else late_buffers) for each in operands) + barrier_bytes


@functools.cache
def _copies_asynchronously() -> bool:
    """Says whether the installed Triton, or the newest if there is none, does so on gfx950."""
    if switch := os.environ.get("TRITON_HIP_USE_ASYNC_COPY"):
        return switch.lower() in ("1", "true", "on", "yes", "y")
    # Importing it takes a second, and its distribution has several names.
    spec = importlib.util.find_spec("triton")
    text = Path(spec.origin).read_text(encoding="utf-8") if spec and spec.origin else ""
    version = re.search(r"__version__ = .(\d+)\.(\d+)", text)
    return version is None or tuple(map(int, version.groups())) >= (3, 8)


def _store_smem_bytes(config: TritonConfig, kind: Kind, gpu: Gpu, multiplier: Multiplier) -> int:
    """Sums are put in the order of the output's lines through shared memory, in rounds."""
    if gpu.vendor == "amd" and multiplier != "thread":
        return 0
    if gpu.arch == "sm_90" and multiplier == "warpgroup" and kind.out.bits == 32:
        return min(config.block_m, 16 * config.num_warps) * config.block_n * 4
    return min(config.block_m * config.block_n * kind.out.bits // 8, 4096 * config.num_warps)


def _registers(
    config: TritonConfig, kind: Kind, gpu: Gpu, multiplier: Multiplier, warps_m: int, *operands: StagedTile
) -> int:
    """Estimates a thread's registers, with weights that are fitted to the compilers' counts."""
    threads = config.num_warps * gpu.warp_size
    warps_m = warps_m or 1 << config.num_warps.bit_length() // 2
    rows, columns = max(config.block_m / warps_m, 16), max(config.block_n * warps_m / config.num_warps, 8)
    loads = sum(each.size_bytes / each.load_bytes for each in operands) / threads
    sums, step_bytes = rows * columns / gpu.warp_size, config.block_k * kind.x.bits / 8
    fragments = (rows + columns) / (4 * gpu.warp_size)  # for each byte along k
    limit = min(gpu.registers_per_thread, gpu.registers_per_sm // threads)
    if gpu.vendor == "nvidia":
        # With no load ahead, all are issued before the barrier, each into a register however narrow it is.
        staged = sum(max(each.size_bytes / 4, each.loads * gpu.warp_size) for each in operands) / threads
        staged *= not any(each.is_pipelined for each in operands)
        read = {"thread": 10 + 1.1 * min(sums, 64), "warp": 0.35 * fragments * min(step_bytes, 128), "warpgroup": 0}
        wanted = 22 + sums + 2.1 * loads + 0.5 * staged + read[multiplier]
        # An address takes two registers. Rather than spill, ptxas works out those of scattered loads as it goes.
        scattered = sum(each.loads for each in operands if each.is_scattered) / config.num_warps
        return round(max(min(wanted - 0.5 * scattered, limit), wanted - 2.6 * scattered))
    kept = 20 + sums + 1.3 * (loads + min(loads, 32))  # past some number, addresses are worked out again
    # A whole step's operands are read before its first multiply, or half of them if that avoids a spill.
    kept += 2 * min(loads, 32) * (config.num_stages > 2)
    held = 1.1 * fragments * step_bytes
    return round(max(min(kept + held, limit), kept + held / 2))
