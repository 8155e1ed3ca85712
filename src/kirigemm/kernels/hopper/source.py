"""Puts one kernel's source together from its spec: the constants, the parameters, the three parts and gemm.cu."""

import functools

from kirigemm.kernels import epilogue
from kirigemm.kernels.gemm import MAX_BATCH_DIMS, MAX_GROUPS
from kirigemm.kernels.hopper.scheduler import Scheduler, cluster_split
from kirigemm.kernels.hopper.scheduler.scheduler import DIVISOR
from kirigemm.kernels.hopper.scheduler.workspace import SUMMING_THREADS
from kirigemm.kernels.hopper.spec import TABLES_OFFSET_BYTES, Spec
from kirigemm.kernels.hopper.tile import SLAB_ROWS
from kirigemm.kernels.structs import Struct
from kirigemm.launch import Source, device_code

_PRODUCER_REGISTERS = 40


@functools.cache
def params(scheduler: type[Scheduler]) -> Struct:
    """Declares the kernel's run-time parameters."""
    return Struct(
        "Params",
        stride_inner="i64",  # of the output, in elements
        stride_outer="i64",
        **scheduler.fields,
        by_raster=DIVISOR,  # the units in one raster group
        by_split=DIVISOR,
        units_a="u32",
        raster_width="u32",
        last_coord_a="u32",
        size_inner="u32",
        size_outer="u32",
        a_is_inner="u32",
        out_aligned="u32",
        weights_on_a="u32",
        block_bytes_a="u32",  # that TMA moves for a block of k
        block_bytes_b="u32",
        blocks="u32",  # along the whole of k
        steps="u32",  # the stages that those blocks fill
        stages="u32",
        split="u32",
        by_unit_a=DIVISOR,
        unit_a="u32",  # tiles along A in a unit
        unit_b="u32",
        unit_tiles="u32",
        sharers_of_a="u32",  # a bit for each CTA that shares rank 0's A, or 0 if no other does
        sharers_of_b="u32",
        prefetch_blocks="u32",
        stream_weights="u32",  # each weight is read once, so L2 should not keep it
        format_gathers="u32",  # the gather warp copies a part of each stage
        batches=epilogue.BATCHES,
        a_depths=("u32", MAX_BATCH_DIMS),  # batch strides, in the third coordinate of each map
        b_depths=("u32", MAX_BATCH_DIMS),
        out_depths=("u32", MAX_BATCH_DIMS),
        out_batches=("i64", MAX_BATCH_DIMS),  # the same in elements
        parts="u32",  # of a block, that are loaded and multiplied
    )


@functools.cache
def source(spec: Spec) -> Source:
    tile, format = spec.tile, spec.format
    files = (
        *("scheduler/gather_rows.cuh", "pipeline.cuh", "epilogue/output.cuh"),
        "epilogue/gate.cuh" if tile.gate else "epilogue/finish.cuh",
        *("epilogue/direct.cuh", "epilogue/store.cuh", "epilogue/last_tile.cuh", "epilogue/quads.cuh"),
        "scheduler/write_slice.cuh" if spec.workspace else "scheduler/cluster_split.cuh",
        *("mainloop/accumulators.cuh", f"mainloop/{format.name}.cuh", "gemm.cu"),
    )
    return _assembled(spec, f"kirigemm_{spec}", format.declarations, files)


@functools.cache
def summing_source(spec: Spec) -> Source:
    """Gives the second kernel of the workspace scheduler."""
    files = ("epilogue/output.cuh", "epilogue/quads.cuh", "scheduler/sum_slices.cu")
    return _assembled(spec, f"kirigemm_sum_of_{spec}", f"#define SUMMING_THREADS {SUMMING_THREADS}u", files)


def _assembled(spec: Spec, entry: str, declarations: str, files: tuple[str, ...]) -> Source:
    tile, format = spec.tile, spec.format
    a_transposed, b_transposed = tile.transposed
    constants = {
        "TILE_A": tile.rows,
        "TILE_B": tile.columns,
        "PIECES": tile.pieces,
        "PIECE_ROWS": tile.rows // tile.pieces,
        "X_BYTES": tile.kind.x.size_bytes,
        "GROUPED": tile.kind.grouped,
        "GROUPS_ON_A": tile.kind.grouped and not tile.swap,
        "SLICES": spec.workspace,
        "MAX_GROUPS": MAX_GROUPS,
        "SCHEDULER_OFFSET": spec.scheduler_offset_bytes,
        "GENERAL": spec.general,
        "WARPGROUPS": tile.warpgroups,
        "WARPGROUPS_K": tile.warpgroups_k,
        "SLABS": tile.slabs,
        "SLAB_ROWS": SLAB_ROWS,
        "THREADS": spec.threads,
        "CTAS_PER_SM": spec.max_ctas_per_sm,
        "PRODUCER_REGISTERS": _PRODUCER_REGISTERS,
        "CONSUMER_REGISTERS": spec.consumer_registers,
        "C_PAIRS_AT_ONCE": spec.c_pairs_at_once,
        "TABLES_OFFSET": TABLES_OFFSET_BYTES,
        "STAGES_OFFSET": spec.stages_offset_bytes,
        "MAX_STAGES": spec.max_stages(1),
        "A_TRANSPOSED": a_transposed,
        "B_TRANSPOSED": b_transposed,
        "A_LINE_BYTES": format.line_bytes.a,
        "B_LINE_BYTES": format.line_bytes.b,
        "A_BYTES": format.block_bytes.a,
        "B_BYTES": format.block_bytes.b,
        "PIECE_BYTES": format.piece_bytes.a,
        "SLAB_BYTES": format.slab_bytes,
        "STAGE_BYTES": format.stage_bytes,
        "BLOCK_K": format.block_k,
        "BLOCKS": format.blocks,
        "PARTS": format.parts,
        "CUTS_BLOCK": format.cuts_block,
        "GATHERS": format.gathers,
        **format.constants,
        **spec.store.constants,
        **cluster_split.constants(tile),
    }
    lines = [
        device_code("ptx.cuh"),
        epilogue.text(tile.kind, spec.fusion),
        f"#define ENTRY {entry}",
        *(f"#define {name} {value:d}u" for name, value in constants.items()),
        DIVISOR.declaration,
        params(type(spec.scheduler)).declaration,
        declarations,
        *(
            device_code(f"hopper/{file}")
            for file in ("scheduler/work.cuh", f"scheduler/{spec.scheduler.name}.cuh", *files)
        ),
    ]
    return Source(entry, "\n".join(lines), "sm_90a")
