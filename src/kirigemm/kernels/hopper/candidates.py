"""Lists every way to run the menu's kernels, with the work of each and the shapes on which it is worth running."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kirigemm.hardware import Gpu
from kirigemm.kernels.counts import Counts, Reduction
from kirigemm.kernels.epilogue import PLAIN, Fusion
from kirigemm.kernels.hopper.config import MULTICASTS, Config, Sharers
from kirigemm.kernels.hopper.spec import Spec, menu
from kirigemm.problem import Kind, Limits

_LEAST_SLICED_STEPS, _LEAST_SLICED_K = 16, 4096  # less does not pay for a second kernel
_SUMMING_ROOM_BYTES = 10 * 1024
_MIN_PAIRED_AREA = 64 * 64  # a smaller tile waits on DRAM or on barriers, and on L2 only if it is misaligned
_MIN_WIDE_AREA = 64 * 24


@dataclass(frozen=True)
class Candidate:
    """A candidate is a config but for its stages, grid and tile order, which the model derives from the shape."""

    spec: Spec
    ctas_per_sm: int
    split_k: int = 1
    multicast: str = "none"

    @property
    def swap(self) -> bool:
        return self.spec.tile.swap

    @property
    def tile_m(self) -> int:
        return self.spec.tile.m

    @property
    def tile_n(self) -> int:
        return self.spec.tile.n

    @property
    def warpgroups_k(self) -> int:
        return self.spec.tile.warpgroups_k

    @property
    def workspace(self) -> bool:
        return self.spec.workspace

    @property
    def sharers(self) -> Sharers:
        return MULTICASTS[self.multicast]

    @property
    def cluster(self) -> int:
        return self.split_k * self.sharers.x * self.sharers.w

    @property
    def max_stages(self) -> int:
        """A small tile leaves the summing kernel room to start early. A large one has no registers to leave."""
        spec = self.spec
        is_small = not spec.consumer_registers and spec.tile.consumer_warpgroups <= 2
        return spec.max_stages(self.ctas_per_sm, _SUMMING_ROOM_BYTES * (self.workspace and is_small))

    def config(self, clusters: int = 1, group: int = 1, stages: int = 0) -> Config:
        """Completes the candidate. Checking the fields would take longer than selecting them."""
        config, fields = object.__new__(Config), self._least_config.copy()
        fields["grid"] *= clusters
        fields["group"], fields["stages"] = group, stages or fields["stages"]
        object.__setattr__(config, "__dict__", fields)
        return config

    @functools.cached_property
    def _least_config(self) -> dict[str, Any]:
        own = ("tile_m", "tile_n", "swap", "ctas_per_sm", "split_k", "warpgroups_k", "workspace", "multicast")
        return vars(Config(**{name: getattr(self, name) for name in own}, stages=self.max_stages, grid=self.cluster))

    def refusal(self, gpu: Gpu, limits: Limits) -> str | None:
        """Says why the candidate is ruled out whatever the shape, if it is."""
        if not self._places(gpu, limits):
            return "the card cannot hold a cluster of that size"
        if limits.batch_invariant and (self.split_k * self.warpgroups_k > 1 or self.workspace):
            return "a split of k would make a row's bits depend on m"
        if self.workspace and not limits.workspace:
            return "the caller cannot give it a workspace"
        if limits.gathers and (self.multicast != "none" or not self.swap):
            return "it pays only where TMA loads x"
        if limits.sm_budget and (self.ctas_per_sm > 1 or self.workspace):
            return "its CTAs would spread over more SMs than the budget"
        return None

    def counts(self, gpu: Gpu, limits: Limits) -> Counts:
        """Adds the grid to what the format and the store count."""
        places, is_grouped = self._places(gpu, limits), self.spec.tile.kind.grouped
        return Counts(
            **self.spec.format.counts,
            **self.spec.store.counts,
            **self._shapes(places, limits.sm_budget or gpu.sm_count, is_budgeted=bool(limits.sm_budget)),
            tile_m=self.tile_m,
            tile_n=self.tile_n,
            places=places,
            ctas_per_sm=self.ctas_per_sm,
            stages=self.max_stages,
            split_k=self.split_k,
            reduction=Reduction.LAST_WAVE if self.workspace else Reduction.CLUSTER,
            cluster_ctas=self.cluster,
            cluster_m=self.sharers.w,
            cluster_n=self.sharers.x,
            repeats_rows=is_grouped and not limits.gathers,
            gathers_rows=limits.gathers,
            is_persistent=True,
            is_dependent=True,
            rasters_m=self.swap or is_grouped,
        )

    def _places(self, gpu: Gpu, limits: Limits) -> int:
        return min(gpu.cluster_capacity[self.cluster - 1], (limits.sm_budget or gpu.sm_count) // self.cluster)

    def _shapes(self, places: int, sm_count: int, is_budgeted: bool) -> dict[str, Any]:
        """Bounds the shapes on which the candidate is worth running."""
        tile_m, tile_n, smaller = self.tile_m, self.tile_n, _next_smaller(self.spec)
        # No smaller tile covers as much, under half of a large tile is padding, and each sharer has a tile.
        least_m = max(smaller.m, tile_m // 2 * (tile_m >= 128), tile_m * (self.sharers.w - 1))
        least_n = max(smaller.n, tile_n // 2 * (tile_n >= 256), tile_n * (self.sharers.x - 1))
        is_shared, is_grouped = self.multicast != "none", self.spec.tile.kind.grouped
        if not self.swap and (is_shared or tile_n > 96):  # so few rows do better as wgmma's B
            least_m = max(least_m, 16)
        if is_shared and is_grouped:  # which pays only on long groups
            least_m = 8 * tile_m
        # A large tile, or a multicast, pays only on a busy card. A wide one pays only where rows straddle cache lines.
        area, is_wide = tile_m * tile_n, is_shared and self.cluster > 2
        is_extra = _needs_misalignment(self.spec)
        least_fill = max(0.25 * (area > 128 * 64), 0.2 * is_shared)
        if area > 128 * 64 and not (is_grouped or is_budgeted):
            least_fill = max(least_fill, 0.6 if area > 128 * 128 else 0.45)
        if (is_extra or is_wide) and not is_budgeted:
            least_fill = max(least_fill, 0.6 if is_extra else 0.45)
        bounds: dict[str, Any] = {"least_m": least_m + 1, "least_n": least_n + 1}
        bounds |= {"least_units": least_fill * places, "needs_misalignment": is_wide or _is_passed_over(self.spec)}
        if is_extra or is_wide:  # over more waves, the usual tiles and pairs do as well
            bounds["most_units"] = 2 * places * self.ctas_per_sm
        if self.workspace:
            bounds["least_k"] = max(_LEAST_SLICED_STEPS * self.spec.format.step_k, _LEAST_SLICED_K)
        if self.split_k > 1:  # which is for when there are too few tiles, and gives each CTA two stages
            bounds["least_k"] = self.spec.format.step_k * (2 * self.split_k - 1) + 1
            waves = 2 if self.split_k == 2 and is_grouped and not is_budgeted else 1
            bounds["most_units"] = waves * places * self.ctas_per_sm
        if tile_m < 64:
            bounds |= {"outgrown_m": 2 * tile_m * self.sharers.w, "outgrown_units": 2 * places}
        elif tile_n < 64:
            bounds |= {"outgrown_n": 2 * tile_n * self.sharers.x, "outgrown_units": 2 * places}
        elif tile_m * tile_n < 128 * 96:
            bounds |= {"outgrown_m": 256, "outgrown_n": 256, "outgrown_units": 6 * sm_count / self.cluster}
        return bounds


@functools.cache
def candidates(kind: Kind, fusion: Fusion = PLAIN) -> tuple[Candidate, ...]:
    specs = (spec for sliced in (False, True) for swap in (True, False) for spec in _specs(kind, swap, fusion, sliced))
    return tuple(each for spec in specs for each in _uses(spec))


def _needs_misalignment(spec: Spec) -> bool:
    return spec.format.needs_misalignment(spec.workspace)


def _is_passed_over(spec: Spec) -> bool:
    """Says whether aligned inputs do without the tile. The boxes of a padded one would straddle their lines."""
    return _needs_misalignment(spec) or spec.format.loaded_columns > spec.tile.columns


class _Sides(NamedTuple):
    m: int
    n: int


@functools.cache
def _next_smaller(spec: Spec) -> _Sides:
    """Finds the next m down on the menu at the tile's n, and the other way round; 0 where there is none."""
    tile = spec.tile
    specs = _specs(tile.kind, tile.swap, spec.fusion, spec.workspace)
    alike = (other.tile for other in specs if _is_passed_over(other) <= _is_passed_over(spec))
    others = [other for other in alike if other.warpgroups_k == tile.warpgroups_k]
    return _Sides(
        max((other.m for other in others if other.n == tile.n and other.m < tile.m), default=0),
        max((other.n for other in others if other.m == tile.m and other.n < tile.n), default=0),
    )


@functools.cache
def _specs(kind: Kind, swap: bool, fusion: Fusion, sliced: bool) -> list[Spec]:
    """Lists the menu, less tiles of no use this way round."""
    if sliced:
        whole = () if kind.grouped else _specs(kind, swap, fusion, False)
        return [
            replace(spec, workspace=True)
            for spec in whole
            if spec.tile.columns in spec.format.sliced_menu.get(spec.tile.rows, ()) and spec.tile.warpgroups_k == 1
        ]
    specs = (spec for spec in menu(kind, swap, fusion).values() if swap or spec.tile.columns >= 16)
    return [spec for spec in specs if spec.format.is_ranked]


def _uses(spec: Spec) -> Iterator[Candidate]:
    for ctas_per_sm in (1,) if spec.workspace else range(1, spec.max_ctas_per_sm + 1):
        if not _needs_misalignment(spec):  # which a multicast always eases
            yield Candidate(spec, ctas_per_sm)
        yield from (Candidate(spec, ctas_per_sm, multicast=name) for name in _multicasts(spec, ctas_per_sm))
        yield from (Candidate(spec, ctas_per_sm, split) for split in _splits(spec, ctas_per_sm))


def _splits(spec: Spec, ctas_per_sm: int) -> tuple[int, ...]:
    """Lists the splits in a cluster that are worth trying. Each one more slows every selection."""
    if spec.tile.gate or spec.workspace:
        return ()
    if _needs_misalignment(spec):
        return (4, 8) if ctas_per_sm == 1 else ()
    if spec.tile.rows * spec.tile.columns > 64 * 128:
        return (2, 3, 4, 8)
    packs_badly = ctas_per_sm > 1 and spec.format.name == "dense"
    return (2, 4, 8, 16) if packs_badly else (2, 3, 4, 6, 8, 16)


def _multicasts(spec: Spec, ctas_per_sm: int) -> tuple[str, ...]:
    """Lists the multicasts worth trying. Clusters of more than two leave SMs idle, and pay only where L2 limits."""
    tile, kind = spec.tile, spec.tile.kind
    area = tile.rows * tile.columns
    pairs = ("x", "w") if area >= _MIN_PAIRED_AREA else ()
    if kind.grouped:  # whose sharers of w would mostly be padding
        return () if tile.gate else pairs[:1]
    is_wide = area >= _MIN_WIDE_AREA and ctas_per_sm == 1 and spec.format.name == "dense" and kind.x.bits == 16
    in_line = ("x4", "w4") if area <= 128 * 128 or spec.workspace or _needs_misalignment(spec) else ()
    return (*pairs, "xw", *in_line) if is_wide else pairs
