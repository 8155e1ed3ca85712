"""The GPU record, and the profiles that fill it: one TOML file for each card, beside this one."""

import functools
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from kirigemm.errors import unknown_name

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Gpu:
    """What the model knows of a card."""

    name: str
    title: str
    evidence: str  # "calibrated": `constants` were fitted to timings from this card. "datasheet": they were not.
    sm_count: int
    clock_mhz: int  # the boost clock
    dram_gb_per_s: int
    l2_bytes: int
    memory_gib: int
    power_limit_w: int
    cluster_capacity: tuple[int, ...]  # clusters of 1, 2, ... 16 CTAs that fit at once, at one CTA to an SM
    constants: tuple[tuple[str, float], ...] = field(repr=False)  # the model's, by name


def profile_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def profile(name: str) -> Gpu:
    """The card of that name, in any letter case."""
    if not isinstance(name, str) or name.lower() not in profile_names():
        raise unknown_name("GPU", name, profile_names())
    return _load(name.lower())


@functools.cache
def _load(name: str) -> Gpu:
    fields = tomllib.loads((_FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    fields["cluster_capacity"] = tuple(fields["cluster_capacity"])
    fields["constants"] = tuple(fields["constants"].items())
    return Gpu(name=name, **fields)
