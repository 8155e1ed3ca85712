"""Describes operands to TMA. Every map has three dimensions, of which the last, its depth, runs through the batch."""

import math
from typing import NamedTuple

from kirigemm import dtypes
from kirigemm.arithmetic import ceil_div, round_up
from kirigemm.errors import UnsupportedError
from kirigemm.kernels.gemm import ALIGNMENT_BYTES, Gemm, Slot, View
from kirigemm.launch import Pointer, TensorMap
from kirigemm.problem import MAX_SIZE

L2_PROMOTION_BYTES = 128
PACKED_ROW_BYTES = 512  # the longest row of 16-bit elements that a box can have; packed weights move as such rows


class Depths(NamedTuple):
    """Describes a batch as one dimension, whose stride divides every batch stride, so one coordinate will do."""

    size: int
    stride: int
    of_batches: tuple[int, ...]  # each batch dimension's stride, in depths


class Input(NamedTuple):
    """Says how one operand is loaded."""

    map: TensorMap
    depths: tuple[int, ...]
    block_bytes: int  # that TMA moves for one piece's block of k
    parameters: tuple[TensorMap | Pointer | bytes, ...] = ()  # its share of FORMAT_PARAMETERS
    gathers: bool = False  # the gather warp copies a part of it


def plain_input(gemm: Gemm, slot: Slot, tile_rows: int, line_bytes: int, block_k: int) -> Input:
    """Describes a plain operand to TMA.

    If the tile has more rows than the matrix, the rest are never loaded, and what comes of them is never stored.
    A line that is shorter than its swizzle still takes the swizzle's width in shared memory.
    """
    problem, kind = gemm.problem, gemm.problem.kind
    view, rows, is_k_major = (
        (gemm.x, problem.m, kind.x_is_k_major) if slot is Slot.X else (gemm.w, problem.n, kind.w_is_k_major)
    )
    (row_stride, k_stride), element_bytes = view.strides, view.dtype.size_bytes
    tile_rows, box_length = min(tile_rows, rows), line_bytes // element_bytes
    if is_k_major:
        box_length = min(box_length, block_k)
        length, lines, stride, box_lines, boxes = problem.k, rows, row_stride, tile_rows, block_k // box_length
    else:
        length, lines, stride, box_lines, boxes = rows, problem.k, k_stride, block_k, ceil_div(tile_rows, box_length)
        box_length = min(box_length, round_up(rows, ALIGNMENT_BYTES // element_bytes))
    stride_bytes = stride * element_bytes if lines > 1 else round_up(length * element_bytes, ALIGNMENT_BYTES)
    depths = input_depths(gemm, view, 0)
    tensor_map = TensorMap(
        slot,
        element_bytes,
        (length, lines, depths.size),
        (stride_bytes, depths.stride * element_bytes or stride_bytes),
        (box_length, box_lines, 1),
        swizzle_bytes(line_bytes),
        L2_PROMOTION_BYTES,
        rounds_to_tf32=kind.x is dtypes.TF32,
    )
    return Input(tensor_map, depths.of_batches, boxes * box_lines * box_length * element_bytes)


def depths_of(gemm: Gemm, view: View, stride: int) -> Depths:
    """Without a stride, it takes the greatest that will do."""
    if not gemm.batch_shape:
        return Depths(1, stride, ())
    stride = stride or math.gcd(*view.batch_strides)
    depths = tuple(batch_stride // (stride or 1) for batch_stride in view.batch_strides)
    deepest = sum((size - 1) * depth for size, depth in zip(gemm.batch_shape, depths, strict=True))
    return Depths(1 + deepest, stride, depths)


def input_depths(gemm: Gemm, view: View, stride: int) -> Depths:
    depths = depths_of(gemm, view, stride)
    if depths.size > MAX_SIZE:
        raise UnsupportedError(f"The batch strides {view.batch_strides} span more than {MAX_SIZE:,} common steps.")
    return depths


def swizzle_bytes(line_bytes: int) -> int:
    return line_bytes if line_bytes > 16 else 0
