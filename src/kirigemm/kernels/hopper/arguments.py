"""From a problem and a config to a launch."""

import math

from kirigemm.dtypes import as_dtype
from kirigemm.errors import UnsupportedError
from kirigemm.hardware import Gpu
from kirigemm.kernels.hopper.config import Config, tile_of
from kirigemm.kernels.hopper.source import pack_params, source
from kirigemm.kernels.hopper.tile import BLOCK_K, COMPRESSED_ROW_BYTES, SLAB_ROWS, SMEM_LIMIT_BYTES, Tile
from kirigemm.kernels.sparsify import layout
from kirigemm.launch import Launch, Pointer, TensorMap
from kirigemm.problem import Problem

_X, _W, _OUT = range(3)
_SHARE_NONE, _SHARE_A, _SHARE_B = range(3)
_MAX_CTAS = 2**31 - 1
_MAX_TMA_STRIDE_BYTES = 2**40 - 16
_UNUSED_MAP = bytes(128)
_L2_PROMOTION_BYTES = 128
# About what DRAM delivers between the last load of one kernel and the first of the next.
_PREFETCH_BYTES = 5 * 2**20


def launch(
    problem: Problem,
    config: Config,
    gpu: Gpu,
    *,
    x_stride: int,
    w_stride: int,
    out_strides: tuple[int, int],
    out_aligned: bool,
) -> Launch:
    """The launch over the operands x, w (or its compressed bytes) and out, none of them empty.

    Strides are in elements. The addresses and row strides of x and w must be multiples of 16 bytes. The output may
    lie in any way; `out_aligned` says whether its address is such a multiple.
    """
    tile = tile_of(config, problem.sparse)
    m, n, k = problem.m, problem.n, problem.k
    x_map = _dense_map(_X, m, k, x_stride, config.tile_m)
    w_map = _compressed_map(n, k, tile) if problem.sparse else _dense_map(_W, n, k, w_stride, config.tile_n)

    units_m = -(-m // (config.tile_m * (2 if config.multicast == "w" else 1)))
    units_n = -(-n // (config.tile_n * (2 if config.multicast == "x" else 1)))
    units_a, units_b = (units_n, units_m) if config.swap else (units_m, units_n)
    units = units_a * units_b
    blocks = -(-k // BLOCK_K)
    steps = -(-blocks // tile.blocks)
    split = min(config.split_k, steps)
    if config.multicast == "none":
        share, cluster = _SHARE_NONE, split
    else:
        share, cluster = _SHARE_A if (config.multicast == "w") == config.swap else _SHARE_B, 2
    if units * cluster > _MAX_CTAS:
        raise UnsupportedError(f"{problem} has more than {_MAX_CTAS:,} tiles of {config.tile_m}x{config.tile_n}.")
    ctas = cluster * (units if split > 1 else min(units, max(config.grid // cluster, 1)))

    n_is_inner = abs(out_strides[1]) <= abs(out_strides[0]) or m == 1
    sizes, strides = ((n, m), (out_strides[1], out_strides[0])) if n_is_inner else ((m, n), out_strides)
    a_is_inner = n_is_inner == config.swap
    out_map = _output_map(sizes, strides, tile, a_is_inner) if out_aligned else None

    map_a, map_b = (w_map, x_map) if config.swap else (x_map, w_map)
    size_a, size_b = (n, m) if config.swap else (m, n)
    if problem.sparse:
        size_a += -size_a % SLAB_ROWS
    prefetch_blocks = round(_PREFETCH_BYTES / (max(ctas, gpu.sm_count // 2) * _box_bytes(w_map)))
    streams_weights = m < n and m <= 2 * config.tile_m  # each weight is read by one tile, or by two side by side
    params = pack_params(
        stride_inner=strides[0],
        stride_outer=strides[1],
        size_inner=sizes[0],
        size_outer=sizes[1],
        a_is_inner=a_is_inner,
        out_aligned=out_map is not None,
        weights_on_a=config.swap,
        units=units,
        units_a=units_a,
        units_b=units_b,
        group=min(config.group, units_b),
        last_corner_a=max(size_a - tile.rows, 0),
        last_corner_b=max(size_b - tile.columns, 0),
        box_bytes_a=_box_bytes(map_a),
        box_bytes_b=_box_bytes(map_b),
        blocks=blocks,
        steps=steps,
        stages=config.stages,
        split=split,
        share=share,
        prefetch_blocks=min(prefetch_blocks, blocks // (4 * split)) if streams_weights else 0,
        stream_weights=streams_weights,
    )
    return Launch(
        source=source(tile, as_dtype(problem.dtype)),
        grid=(ctas, 1, 1),
        threads=tile.threads,
        parameters=(map_a, map_b, out_map or _UNUSED_MAP, Pointer(_OUT), params),
        smem_bytes=SMEM_LIMIT_BYTES[config.ctas_per_sm],  # all of its share, which keeps further CTAs off the SM
        cluster=cluster,
        dependent=True,
    )


def _box_bytes(tensor_map: TensorMap) -> int:
    return tensor_map.element_bytes * math.prod(tensor_map.box)


def _dense_map(operand: int, rows: int, k: int, stride: int, tile_rows: int) -> TensorMap:
    """The third dimension is idle: it lets one instruction serve this map and a compressed one.

    If the tile has more rows than the matrix, the rest are never loaded, and what comes of them is never stored.
    """
    stride_bytes = 2 * stride if rows > 1 else -(-k // 8) * 16  # a lone row's stride may be anything
    box = (BLOCK_K, min(tile_rows, rows), 1)
    return TensorMap(operand, 2, (k, rows, 1), (stride_bytes,) * 2, box, 128, _L2_PROMOTION_BYTES)


def _compressed_map(n: int, k: int, tile: Tile) -> TensorMap:
    """The stored blocks are swizzled already, so they move as plain rows."""
    k_blocks, row_blocks, block_bytes = layout.compressed_shape(n, k, as_dtype("bf16"))
    row = COMPRESSED_ROW_BYTES
    sizes = (row // 2, row_blocks * block_bytes // row, k_blocks)
    box = (row // 2, tile.a_bytes // row, 1)
    return TensorMap(_W, 2, sizes, (row, row_blocks * block_bytes), box, 0, _L2_PROMOTION_BYTES)


def _output_map(sizes: tuple[int, int], strides: tuple[int, int], tile: Tile, a_is_inner: bool) -> TensorMap | None:
    """None unless every line is a whole number of aligned 16-byte pieces."""
    stride_bytes = 2 * (strides[1] if sizes[1] > 1 else sizes[0])
    if strides[0] != 1 or sizes[0] % 8 or stride_bytes % 16 or not 0 < stride_bytes <= _MAX_TMA_STRIDE_BYTES:
        return None
    box = (SLAB_ROWS, tile.round_columns) if a_is_inner else (tile.round_columns, SLAB_ROWS)
    return TensorMap(_OUT, 2, sizes, (stride_bytes,), box, 2 * box[0] if box[0] > 8 else 0)
