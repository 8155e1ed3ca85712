"""A spec is all that is fixed when a kernel is compiled. It adds up its parts' threads, registers and shared memory."""

import functools
from dataclasses import dataclass, replace
from functools import cached_property

from kirigemm.arithmetic import round_up
from kirigemm.errors import InputError
from kirigemm.kernels import epilogue
from kirigemm.kernels.epilogue import PLAIN, Fusion
from kirigemm.kernels.hopper.config import Config
from kirigemm.kernels.hopper.epilogue.store import MAX_BUFFERS, Store
from kirigemm.kernels.hopper.mainloop import Format, format_of
from kirigemm.kernels.hopper.scheduler import Scheduler, cluster_split, scheduler_of
from kirigemm.kernels.hopper.tile import SMEM_LIMIT_BYTES, SWIZZLE_PERIOD_BYTES, Tile
from kirigemm.problem import Kind

MAX_STAGES = 20
# Shared memory holds barriers, the epilogue's tables, the scheduler's own, the store's buffers, the format's own and
# the stages. Each stage, the tables and each buffer have a pair of barriers.
TABLES_OFFSET_BYTES = 16 * (MAX_STAGES + 1 + MAX_BUFFERS)
_OVER_HALF_BYTES = 116 * 1024  # of an SM's shared memory


@dataclass(frozen=True)
class Spec:
    tile: Tile
    fusion: Fusion = PLAIN
    # Takes a batch, and a 16-bit output that TMA cannot address. The code for those slows a small product by 0.2 us.
    general: bool = False
    workspace: bool = False  # as in a `Config`

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Every new m looks the spec's source up, and hashing its parts again would be slow."""
        return hash((self.tile, self.fusion, self.general, self.workspace))

    def __str__(self) -> str:
        """Names the code, which for many kinds is the same with and without `swap`."""
        tile, kind = self.tile, self.tile.kind
        words = (
            self.format.name,
            "grouped" * kind.grouped,
            "sliced" * self.workspace,
            *dict.fromkeys(dtype.name for dtype in tile.types),
            *self.format.words,
            f"to_{kind.out}" * (kind.out is not kind.x),
            "fast" * kind.fast_accumulate,
            *(f"{name}t" * transposed for name, transposed in zip("ab", tile.transposed, strict=True)),
            str(self.fusion),
            "general" * self.general,
            f"{tile.rows}x{tile.columns}" + f"x{tile.warpgroups_k}" * (tile.warpgroups_k > 1),
        )
        return "_".join(filter(None, words))

    @cached_property
    def format(self) -> Format:
        return format_of(self.tile.kind)(self.tile)

    @cached_property
    def scheduler(self) -> Scheduler:
        return scheduler_of(self.tile.kind, self.workspace)(self.format)

    @cached_property
    def store(self) -> Store:
        return Store(
            self.format, round_up(self.scheduler_offset_bytes + self.scheduler.own_bytes, SWIZZLE_PERIOD_BYTES)
        )

    @cached_property
    def scheduler_offset_bytes(self) -> int:
        tables_bytes = epilogue.table_bytes(self.tile.kind, self.fusion, self.tile.rows, self.tile.columns)
        return round_up(TABLES_OFFSET_BYTES + tables_bytes, 16)

    # ---- Threads and registers

    @cached_property
    def consumer_registers(self) -> int:
        """Gives what a consumer thread grows to once the producers shrink, or 0 if an even share is enough."""
        warpgroups, registers = self.tile.consumer_warpgroups, self.format.registers
        return 232 if warpgroups == 2 and registers >= 80 else 152 if warpgroups == 3 and registers >= 64 else 0

    @cached_property
    def threads(self) -> int:
        # Two warps load, one stores and one gathers. But only a whole warpgroup can give its registers away.
        gathers = self.format.gathers or self.scheduler.gathers or self.fusion.tables > 0
        others = 4 if self.consumer_registers else 2 + self.store.buffered + gathers
        return 128 * self.tile.consumer_warpgroups + 32 * others

    @cached_property
    def max_ctas_per_sm(self) -> int:
        fits = self.max_stages(2) >= 3 and self.least_smem_bytes <= SMEM_LIMIT_BYTES[2]
        warpgroups = self.tile.consumer_warpgroups
        is_small = warpgroups * self.format.sum_registers <= 64 and warpgroups * self.format.registers <= 96
        return 2 if fits and warpgroups <= 2 and is_small else 1

    @property
    def c_pairs_at_once(self) -> int:
        """Says how many pairs of c's elements a thread has the registers to load before it uses any."""
        return 4 if self.tile.accumulators > 160 or self.max_ctas_per_sm > 1 else 8

    # ---- Shared memory

    @cached_property
    def stages_offset_bytes(self) -> int:
        return self.store.end_bytes + self.format.own_bytes

    def max_stages(self, ctas_per_sm: int, spared_bytes: int = 0) -> int:
        room_bytes = SMEM_LIMIT_BYTES[ctas_per_sm] - self.stages_offset_bytes - spared_bytes
        return min(room_bytes // self.format.stage_bytes, MAX_STAGES)

    def smem_bytes(self, config: Config) -> int:
        """Gives enough to keep further CTAs of its own off the SM. Those of a summing kernel get what is left."""
        if not self.workspace or config.ctas_per_sm > 1:
            return SMEM_LIMIT_BYTES[config.ctas_per_sm]
        used_bytes = self.stages_offset_bytes + config.stages * self.format.stage_bytes
        return max(used_bytes, self.least_smem_bytes, _OVER_HALF_BYTES)

    @cached_property
    def least_smem_bytes(self) -> int:
        """The last tile's output passes through the stages, and split-K's partial tile through the buffers too."""
        store = self.store
        partial_end_bytes = store.offset_bytes + cluster_split.partial_bytes(self.tile)
        return max(self.stages_offset_bytes + store.last_tile_bytes, partial_end_bytes)


@functools.cache  # a spec remembers what follows from it
def menu(kind: Kind, swap: bool, fusion: Fusion = PLAIN, general: bool = False) -> dict[tuple[int, int, int], Spec]:
    """Lists the legal kernels, by their tiles' rows, columns and warpgroups along k."""
    if fusion.gate and not swap:
        return {}
    tiles = format_of(kind).gated_tiles(kind, fusion.gate) if fusion.gate else format_of(kind).tiles(kind, swap)
    return {(tile.rows, tile.columns, tile.warpgroups_k): Spec(tile, fusion, general) for tile in tiles}


@functools.lru_cache(maxsize=4096)
def spec_of(config: Config, kind: Kind, fusion: Fusion = PLAIN, general: bool = False) -> Spec:
    """Finds the kernel that runs `config`, or says why there is none."""
    specs, name = menu(kind, config.swap, fusion, general), format_of(kind).name
    if not specs:
        cause = "gated" if fusion.gate else "grouped" if kind.grouped else name
        raise InputError(f"A {cause} product needs a config with swap=True: its weight must be wgmma's A operand.")
    size = (config.tile_n, config.tile_m) if config.swap else (config.tile_m, config.tile_n)
    spec = specs.get((*size, config.warpgroups_k))
    if spec is None:
        known = ", ".join(f"{b}x{a}" if config.swap else f"{a}x{b}" for a, b, k in specs if k == config.warpgroups_k)
        raise InputError(
            f"The {name} menu for {kind.x} has no {config.tile_m}x{config.tile_n} tile with swap={config.swap} "
            f"and warpgroups_k={config.warpgroups_k}. It has {known or 'none'}."
        )
    sharing, most = config.ctas_per_sm, spec.max_stages(min(config.ctas_per_sm, spec.max_ctas_per_sm))
    if sharing > spec.max_ctas_per_sm:
        raise InputError(f"A {config.tile_m}x{config.tile_n} tile fits {spec.max_ctas_per_sm} to an SM, not {sharing}.")
    if not 2 <= config.stages <= most:
        raise InputError(
            f"A {config.tile_m}x{config.tile_n} tile takes 2 to {most} stages, not {config.stages}: "
            f"at {sharing} to an SM, a CTA has {SMEM_LIMIT_BYTES[sharing] // 1024} KiB of shared memory."
        )
    if config.workspace and kind.grouped:
        raise InputError("A grouped product cannot split k through the workspace.")
    return replace(spec, workspace=True) if config.workspace else spec


def fitted(config: Config, kind: Kind, fusion: Fusion) -> Config:
    """Cuts a caller's own config down to the shared memory that an epilogue's tables and a padded B leave."""
    plain = spec_of(config, kind._replace(layout="nt"), Fusion(gate=fusion.gate))
    spec = replace(plain, tile=replace(plain.tile, kind=kind), fusion=fusion)
    ctas_per_sm = min(config.ctas_per_sm, spec.max_ctas_per_sm)
    grid = config.grid if ctas_per_sm == config.ctas_per_sm else max(config.grid // config.ctas_per_sm, 1)
    return replace(config, ctas_per_sm=ctas_per_sm, stages=min(config.stages, spec.max_stages(ctas_per_sm)), grid=grid)
