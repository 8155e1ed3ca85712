"""A config holds the free choices of a Hopper launch."""

from dataclasses import dataclass
from typing import NamedTuple

from kirigemm.errors import InputError, InputTypeError, unknown_name

MAX_SPLIT_K = 16  # the largest cluster


class Sharers(NamedTuple):
    """Counts the CTAs that share each load of x, and of w."""

    x: int = 1
    w: int = 1


MULTICASTS = {
    "none": Sharers(),
    "x": Sharers(x=2),
    "w": Sharers(w=2),
    "xw": Sharers(2, 2),
    "x4": Sharers(x=4),
    "w4": Sharers(w=4),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Says how to run `x[m, k] @ w[n, k].T` on Hopper. Only the tile is compiled in; the rest are run-time arguments.

    A config made for one shape runs any other: `split_k`, `grid` and `group` are cut down to the work there is.
    """

    tile_m: int  # rows of x in a tile
    tile_n: int  # rows of w in a tile
    swap: bool  # w is wgmma's A operand and x its B, as a sparse w must be
    stages: int
    ctas_per_sm: int = 1  # 2 leaves room for a second CTA, of this kernel or the next
    split_k: int = 1  # CTAs, one cluster, that divide a tile's k
    warpgroups_k: int = 1  # warpgroups of one CTA that divide it too; part of the tile, and only for narrow weights
    workspace: bool = False  # the last wave's tiles are cut along k to fill the grid, and added up by a second kernel
    multicast: str = "none"  # the operands that CTAs load once for all of them, which are two unless a number follows
    grid: int = 132  # the most CTAs to share the tiles among; split-K launches a cluster for each tile instead
    group: int = 1  # tile order: the width of a raster group, in clusters along wgmma's B operand, or along groups

    def __post_init__(self) -> None:
        for name, kind in _FIELD_TYPES:
            value = getattr(self, name)
            if type(value) is not kind:
                raise InputTypeError(f"The config's {name} must be of type {kind.__name__}, not {value!r}.")
            if isinstance(value, int) and kind is int and value < 1:
                raise InputError(f"The config's {name} must be at least 1, not {value}.")
        if self.multicast not in MULTICASTS:
            raise unknown_name("multicast", self.multicast, MULTICASTS)
        if self.split_k > MAX_SPLIT_K:
            raise InputError(f"split_k is {self.split_k}, but a cluster holds at most {MAX_SPLIT_K} CTAs.")
        if self.split_k > 1 and self.multicast != "none":
            raise InputError("A cluster serves split-K or multicast, not both.")
        if self.split_k > 1:  # so that it can be set on any of the model's picks
            object.__setattr__(self, "workspace", False)

    @property
    def cluster(self) -> int:
        """Counts the CTAs in a cluster."""
        sharers = MULTICASTS[self.multicast]
        return self.split_k * sharers.x * sharers.w

    def __str__(self) -> str:
        parts = [f"{self.tile_m}x{self.tile_n}{' swapped' if self.swap else ''}", f"{self.stages} stages"]
        if self.warpgroups_k > 1:
            parts.append(f"{self.warpgroups_k} warpgroups along k")
        if self.ctas_per_sm > 1:
            parts.append(f"{self.ctas_per_sm} per SM")
        if self.multicast != "none":
            parts.append(f"multicast {self.multicast}")
        if self.split_k > 1:
            parts.append(f"split-K {self.split_k}")
        if self.workspace:
            parts.append("split-K through the workspace")
        return ", ".join([*parts, f"grid {self.grid}", f"group {self.group}"])


_FIELD_TYPES: list[tuple[str, type]] = list(Config.__annotations__.items())
