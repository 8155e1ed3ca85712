"""Turns a product and a config into a launch."""

from kirigemm.hardware import Gpu
from kirigemm.kernels import epilogue
from kirigemm.kernels.gemm import Gemm, Launches, Slot
from kirigemm.kernels.hopper.config import Config
from kirigemm.kernels.hopper.epilogue.store import Output
from kirigemm.kernels.hopper.scheduler.workspace import SUMMING_BYTES, SUMMING_THREADS
from kirigemm.kernels.hopper.source import params, source, summing_source
from kirigemm.kernels.hopper.spec import spec_of
from kirigemm.launch import Launch, Pointer

_UNUSED_MAP = bytes(128)
_OUT = Pointer(Slot.OUT)
# About what DRAM delivers between the last load of one kernel and the first of the next.
_PREFETCH_BYTES = 5 * 2**20
_MOST_PREFETCHED = 0.25  # of the blocks of a CTA's first work item


def launch(gemm: Gemm, config: Config, gpu: Gpu) -> Launches:
    return Template(gemm, config, gpu).launches(gemm, config)


class Template:
    """A template holds the part of a launch that depends on neither m nor the config's `grid`, `group` and `stages`.

    It serves another product that differs in just those, and in the strides of x's scales, if both have an m and an n
    of more than 1 and an output that lies by rows.
    """

    def __init__(self, gemm: Gemm, config: Config, gpu: Gpu) -> None:
        problem, out = gemm.problem, Output.of(gemm, config.swap)
        general = problem.batch > 1 or (problem.kind.out.bits == 16 and not out.aligned)
        spec = spec_of(config, problem.kind, epilogue.fusion_of(gemm.epilogue), general)
        x, w = spec.format.x_input(gemm), spec.format.w_input(gemm)
        a, b = (w, x) if config.swap else (x, w)
        self._spec, self._source, self._w, self._out, self._m = spec, source(spec), w, out, problem.m
        self._x_input, self._schedule, self._out_map = spec.format.x_input, spec.scheduler.schedule, spec.store.map
        self._least_wave_ctas, self._reads_each_w_once = gpu.sm_count // 2, all(gemm.w.batch_strides)
        self._terms = epilogue.parameters_by_size(gemm.epilogue, config.swap)
        self._pack = params(type(spec.scheduler)).packer(
            stride_inner=out.stride_inner,
            stride_outer=out.stride_outer,
            size_inner=out.size_inner,
            a_is_inner=out.a_is_inner,
            out_aligned=out.aligned,
            weights_on_a=config.swap,
            batches=epilogue.batches(gemm),
            a_depths=a.depths,
            b_depths=b.depths,
            out_depths=out.depths.of_batches if out.aligned else (),
            out_batches=gemm.out.batch_strides,
            parts=spec.format.parts_for(problem.k) * spec.format.cuts_block,
        )

    @staticmethod
    def key(config: Config) -> object:
        """Gives what the configs that one template serves have in common."""
        return config.tile_m, config.tile_n, config.swap, config.warpgroups_k, config.workspace

    def launches(self, gemm: Gemm, config: Config) -> Launches:
        problem, spec, w = gemm.problem, self._spec, self._w
        x, schedule, pieces = self._x_input(gemm), self._schedule(gemm, config), spec.tile.pieces
        a, b = (w, x) if config.swap else (x, w)
        lines = self._out.size_outer + problem.m - self._m

        rows, prefetch_blocks = schedule.rows_per_weight, 0
        # Each weight is read by one tile, or by two side by side.
        if streams_weights := rows < problem.n and rows <= 2 * config.tile_m and self._reads_each_w_once:
            wave_bytes = max(schedule.ctas, self._least_wave_ctas) * w.block_bytes * pieces
            most_blocks = int(schedule.prefetchable_blocks * _MOST_PREFETCHED)
            prefetch_blocks = min(round(_PREFETCH_BYTES / wave_bytes), most_blocks)
        fields = schedule.fields
        fields.update(
            size_outer=lines,
            block_bytes_a=a.block_bytes * pieces,
            block_bytes_b=b.block_bytes,
            stages=config.stages,
            prefetch_blocks=prefetch_blocks,
            stream_weights=streams_weights,
            format_gathers=x.gathers,
        )
        packed, terms = self._pack(fields), self._terms(problem.m, problem.n)
        out_map = (not schedule.is_one_wave and self._out_map(self._out, lines)) or _UNUSED_MAP
        parameters = (a.map, b.map, out_map, *w.parameters, *x.parameters, _OUT, packed, *schedule.parameters, *terms)
        grid, smem_bytes = (schedule.ctas, 1, 1), spec.smem_bytes(config)
        product = Launch(self._source, grid, spec.threads, parameters, smem_bytes, schedule.cluster, dependent=True)
        if schedule.summing_grid is None:
            return Launches((product,))
        tables_bytes = epilogue.table_bytes(problem.kind, spec.fusion, spec.tile.rows, spec.tile.columns)
        summing = Launch(
            source=summing_source(spec),
            grid=schedule.summing_grid,
            threads=SUMMING_THREADS,
            parameters=(Pointer(Slot.WORKSPACE), _OUT, packed, *terms),
            smem_bytes=SUMMING_BYTES + tables_bytes,
            dependent=True,
        )
        return Launches((product, summing), schedule.workspace_bytes)
