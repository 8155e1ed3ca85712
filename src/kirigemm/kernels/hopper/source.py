"""The source of one kernel: the tile's constants, its one wgmma instruction and its parameters, ahead of gemm.cu."""

import functools
import hashlib
import re
import struct

from kirigemm.dtypes import BF16, DType
from kirigemm.kernels.hopper.tile import BARRIER_BYTES, BLOCK_K, COMPRESSED_ROW_BYTES, SLAB_ROWS, Tile
from kirigemm.kernels.sparsify import layout
from kirigemm.launch import Source, device_code

# The kernel's `Params`, widest first so that nothing is padded.
_PARAMS = {
    "stride_inner": "i64",  # of the output, in elements
    "stride_outer": "i64",
    "size_inner": "u32",
    "size_outer": "u32",
    "a_is_inner": "u32",
    "out_aligned": "u32",  # TMA and 8-byte stores can write the output
    "weights_on_a": "u32",
    "units": "u32",
    "units_a": "u32",
    "units_b": "u32",
    "group": "u32",
    "last_corner_a": "u32",
    "last_corner_b": "u32",
    "box_bytes_a": "u32",
    "box_bytes_b": "u32",
    "blocks": "u32",  # along the whole of k
    "steps": "u32",  # the stages that those blocks fill
    "stages": "u32",
    "split": "u32",
    "share": "u32",
    "prefetch_blocks": "u32",
    "stream_weights": "u32",  # each weight is read once, so L2 should not keep it
}
_PACKER = struct.Struct("<" + "".join({"i64": "q", "u32": "I"}[kind] for kind in _PARAMS.values()))


def pack_params(**values: int) -> bytes:
    packed = _PACKER.pack(*(values[name] for name in _PARAMS))
    return packed + bytes(-len(packed) % 8)


@functools.cache
def source(tile: Tile, dtype: DType) -> Source:
    entry = f"kirigemm_{'sparse' if tile.sparse else 'dense'}_{dtype.name}_{tile.rows}x{tile.columns}"
    constants = {
        "TILE_A": tile.rows,
        "TILE_B": tile.columns,
        "SPARSE": tile.sparse,
        "WARPGROUPS": tile.warpgroups,
        "SLABS": tile.slabs,
        "THREADS": tile.threads,
        "CTAS_PER_SM": tile.max_ctas_per_sm,
        "PRODUCER_REGISTERS": tile.register_split[0],
        "CONSUMER_REGISTERS": tile.register_split[1],
        "SLAB_ROWS": SLAB_ROWS,
        "SLAB_BYTES": tile.slab_bytes,
        "METADATA_OFFSET": layout.VALUES_BYTES,
        "COMPRESSED_ROWS_PER_SLAB": 4608 // COMPRESSED_ROW_BYTES,
        "BLOCK_K": BLOCK_K,
        "BLOCKS": tile.blocks,
        "A_BYTES": tile.a_bytes,
        "B_BYTES": tile.b_bytes,
        "STAGE_BYTES": tile.stage_bytes,
        "DEFER_STORES": tile.defers_stores,
        "STAGING_OFFSET": BARRIER_BYTES,
        "RING_OFFSET": tile.ring_offset_bytes,
        "ROUND": tile.round_columns,
        "BUFFERS": tile.buffers,
        "BUFFER_BYTES": tile.buffer_bytes,
        "PARTIAL_PITCH_A": tile.partial_pitches[0],
        "PARTIAL_PITCH_B": tile.partial_pitches[1],
    }
    lines = [
        device_code("ptx.cuh"),
        f"#define ENTRY {entry}",
        *(f"constexpr u32 {name} = {value:d};" for name, value in constants.items()),
        "struct Params {",
        *(f"    {kind} {name};" for name, kind in _PARAMS.items()),
        "};",
        f"INLINE u32 pack(float low, float high) {{ return pack_{dtype.ptx_name}(low, high); }}",
        _wgmma(tile, dtype),
        device_code("hopper/gemm.cu"),
    ]
    return Source(entry, "\n".join(lines), "sm_90a")


def kernel_hash(tile: Tile) -> str:
    """Names the code that a timing was taken on. Comments and spacing do not count."""
    code = re.sub(r"//.*|\s", "", source(tile, BF16).text)
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def _wgmma(tile: Tile, dtype: DType) -> str:
    """One slab by the tile's columns. SELECTOR says which half of the metadata a sparse instruction reads."""
    count = tile.columns // 2
    a, b, metadata, selector, add = (f"%{count + i}" for i in range(5))
    name = f"wgmma.mma_async{'.sp' if tile.sparse else ''}.sync.aligned.m64n{tile.columns}k{32 if tile.sparse else 16}"
    operands = ["{" + ", ".join(f"%{i}" for i in range(count)) + "}", a, b]
    if tile.sparse:
        operands += [metadata, selector]
    instruction = f"{name}.f32.{dtype.ptx_name}.{dtype.ptx_name} {', '.join(operands)}, add, 1, 1, 0, 0;"
    outputs = ", ".join(f'"+f"(acc[{i}])' for i in range(count))
    return f"""
template <u32 SELECTOR> INLINE void wgmma(float (&acc)[{count}], u64 a, u64 b, u32 metadata, bool add) {{
    asm volatile("{{ .reg .pred add; setp.ne.u32 add, {add}, 0; {instruction} }}"
                 : {outputs}
                 : "l"(a), "l"(b), "r"(metadata), "n"(SELECTOR), "r"(u32(add)));
}}
"""
