"""The GPU record, and the profiles that fill it: one TOML file for each card, beside this one."""

import functools
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from kirigemm.errors import InputTypeError, unknown_name
from kirigemm.hardware.hopper_constants import Constants

_FOLDER = Path(__file__).parent


@dataclass(frozen=True, eq=False)  # hashed by identity, which is quick enough to key every selection
class Gpu:
    """What the model knows of a card."""

    name: str
    title: str
    evidence: str  # "calibrated": `constants` were fitted to timings from this card. "datasheet": they were not.
    sm_count: int
    clock_mhz: int  # the boost clock
    dram_gb_per_s: int
    l2_bytes: int
    power_limit_w: int
    cluster_capacity: tuple[int, ...]  # clusters of 1, 2, ... 16 CTAs that fit at once, at one CTA to an SM
    constants: Constants = field(repr=False)


@functools.cache
def profile_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))


def profile_path(name: str) -> Path:
    return _FOLDER / f"{name}.toml"


def profile(name: str) -> Gpu:
    """The card of that name, in any letter case."""
    if not isinstance(name, str):
        raise InputTypeError(f"A GPU is named by a string such as {profile_names()[0]!r}, not by {name!r}.")
    return _load(name.lower())


@functools.cache
def _load(name: str) -> Gpu:
    if name not in profile_names():
        raise unknown_name("GPU", name, profile_names())
    fields = tomllib.loads(profile_path(name).read_text(encoding="utf-8"))
    fields["cluster_capacity"] = tuple(fields["cluster_capacity"])
    lender = fields.pop("constants_from", None)
    fields["constants"] = _load(lender).constants if lender else Constants(**fields["constants"])
    return Gpu(name=name, **fields)
