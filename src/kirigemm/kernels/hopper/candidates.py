"""Every way to run the menu's kernels, as a table with one array for each column, and the rules that thin it out."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kirigemm.hardware import Gpu
from kirigemm.kernels.hopper.config import Config
from kirigemm.kernels.hopper.tile import BLOCK_K, Tile, menu

Column = NDArray[np.float64]

_LOADS_AHEAD_US = 1.6  # about twice the latency of a busy DRAM
_SPLITS = (2, 3, 4, 6, 8, 16)
_MIN_MULTICAST_AREA = 64 * 64  # a smaller tile waits on DRAM or on barriers, never on L2


@dataclass(frozen=True)
class Candidate:
    """A config but for its grid and tile order, which follow from the shape."""

    tile: Tile
    swap: bool
    ctas_per_sm: int
    split_k: int
    multicast: str

    @functools.cached_property
    def tile_m(self) -> int:
        return self.tile.columns if self.swap else self.tile.rows

    @functools.cached_property
    def tile_n(self) -> int:
        return self.tile.rows if self.swap else self.tile.columns

    @functools.cached_property
    def unit_m(self) -> int:
        """Rows of x in the work of one cluster, as `unit_n` is of w."""
        return self.tile_m * (2 if self.multicast == "w" else 1)

    @functools.cached_property
    def unit_n(self) -> int:
        return self.tile_n * (2 if self.multicast == "x" else 1)

    @functools.cached_property
    def step_k(self) -> int:
        return self.tile.blocks * BLOCK_K

    @functools.cached_property
    def cluster(self) -> int:
        return self.split_k if self.multicast == "none" else 2

    @functools.cached_property
    def max_stages(self) -> int:
        return self.tile.max_stages(self.ctas_per_sm)

    @functools.cached_property
    def smaller(self) -> tuple[int, int]:
        """The next `tile_m` down on the menu at this `tile_n`, and the other way round; 0 where there is none."""
        tile, sizes = self.tile, menu(self.tile.sparse)
        rows = max((r for r, c in sizes if c == tile.columns and r < tile.rows), default=0)
        columns = max((c for r, c in sizes if r == tile.rows and c < tile.columns), default=0)
        return (columns, rows) if self.swap else (rows, columns)

    def resident_clusters(self, gpu: Gpu) -> int:
        return gpu.cluster_capacity[self.cluster - 1] * self.ctas_per_sm

    def rejection(self, m: int, n: int, k: int, gpu: Gpu) -> str | None:
        """Why this candidate is not worth running on that shape, if it is not."""
        units_m, units_n = -(-m // self.unit_m), -(-n // self.unit_n)
        units, resident = units_m * units_n, self.resident_clusters(gpu)
        if not resident:
            return "the card cannot hold a cluster of that size"
        if m <= self.smaller[0] or n <= self.smaller[1]:
            return "a smaller tile covers as much of the output"
        if self.tile_m >= max(2 * m, 128) or self.tile_n >= max(2 * n, 256):
            return "half of the tile or more would be padding"
        if self.tile_m * self.tile_n > 128 * 64 and 4 * units * self.cluster < gpu.sm_count:
            return "so large a tile leaves most of the card idle"
        if self.split_k > 1:
            if k <= self.step_k * (2 * self.split_k - 1):
                return "k is too short to give each CTA of the split two stages"
            if units > resident * (2 if self.split_k == 2 else 1):
                return "the tiles fill the card without so deep a split"
        if (self.multicast == "w" and m <= self.tile_m) or (self.multicast == "x" and n <= self.tile_n):
            return "there is no second tile to share a multicast with"
        narrow = (self.tile_m < 64 and units_m > 2) or (self.tile_n < 64 and units_n > 2)
        small = self.tile_m * self.tile_n < 128 * 96 and min(m, n) > 256
        if (narrow and units > gpu.cluster_capacity[self.cluster - 1] * 2) or (
            small and units * self.cluster > 6 * gpu.sm_count
        ):
            return "a larger tile fills the card and loads less"
        return None

    def config(self, m: int, n: int, gpu: Gpu) -> Config:
        """Completes the candidate with the grid and tile order that suit the shape."""
        units_m, units_n = -(-m // self.unit_m), -(-n // self.unit_n)
        units = units_m * units_n
        # The fewest clusters that need no more waves: each then has as much to do, and more bandwidth to do it with.
        running = -(-units // -(-units // self.resident_clusters(gpu)))
        if running == units and self.multicast != "none":
            # In one wave, neighbouring pairs do best to share the operand that is not multicast.
            group = 1 if (self.multicast == "w") == self.swap else (units_m if self.swap else units_n)
        elif self.swap:
            group = _band_width(running, units_n, units_m, self.unit_n * self.tile.slab_bytes / 8192 / self.unit_m)
        else:
            group = _band_width(running, units_m, units_n, self.unit_m / self.unit_n)
        return Config(
            tile_m=self.tile_m,
            tile_n=self.tile_n,
            swap=self.swap,
            stages=self._stages(running, -(-m // self.tile_m), gpu),
            ctas_per_sm=self.ctas_per_sm,
            split_k=self.split_k,
            multicast=self.multicast,
            grid=self.cluster * (units if self.split_k > 1 else running),
            group=group,
        )

    def _stages(self, running: int, tiles_m: int, gpu: Gpu) -> int:
        """Enough to keep DRAM busy, and no more.

        Once loads queue, each GPC gets an equal share of the bandwidth whatever its number of CTAs, and the fullest
        finishes late. Short of that, each CTA gets an equal share.
        """
        tile = self.tile
        weight_bytes = running * self.cluster * tile.blocks * (tile.a_bytes if self.swap else tile.b_bytes) / tiles_m
        in_flight = round(_LOADS_AHEAD_US * gpu.dram_gb_per_s * 1e3 / weight_bytes)
        return min(max(in_flight, 3) + (not tile.sparse), self.max_stages)  # a dense kernel holds one stage back


def _band_width(running: int, units_a: int, units_b: int, a_over_b_bytes: float) -> int:
    """The width along B at which the clusters running together read the fewest distinct bytes."""
    best = math.sqrt(running * a_over_b_bytes)
    if units_a * best <= running:
        return 1  # a wave spans the whole of A, so B is read once
    return -(-units_b // max(round(units_b / best), 1))


@functools.cache
def candidates(sparse: bool) -> tuple[Candidate, ...]:
    return tuple(candidate for tile in menu(sparse).values() for candidate in _uses(tile))


def column(sparse: bool, value: Callable[[Candidate], float]) -> Column:
    return np.array([value(candidate) for candidate in candidates(sparse)], dtype=np.float64)


def _uses(tile: Tile) -> Iterator[Candidate]:
    for swap in (True,) if tile.sparse or tile.columns < 16 else (True, False):
        for ctas_per_sm in range(1, tile.max_ctas_per_sm + 1):
            yield Candidate(tile, swap, ctas_per_sm, 1, "none")
            if tile.rows * tile.columns >= _MIN_MULTICAST_AREA:
                yield from (Candidate(tile, swap, ctas_per_sm, 1, shared) for shared in "xw")
            yield from (Candidate(tile, swap, ctas_per_sm, split, "none") for split in _SPLITS)
