"""Finds profiles by name or path, and reads them. docs/gpus.md describes the format."""

import dataclasses
import functools
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kirigemm.errors import FormatError, InputError, InputTypeError, unknown_name
from kirigemm.hardware import _checks
from kirigemm.hardware.gpu import Gpu
from kirigemm.hardware.hopper_constants import Constants
from kirigemm.hardware.tiled_constants import TiledConstants

VERSION = 1

_CARDS = Path(__file__).parent / "cards"
_ARCHITECTURES = Path(__file__).parent / "architectures"
_MAX_FILE_BYTES = 2**20
_HOPPER = "h200"  # whose constants serve every card that has none
_FITTED = {"constants": Constants, "tiled": TiledConstants}
_REQUIRED = ("arch", "sm_count", "clock_mhz", "dram_gb_per_s", "power_limit_w", "l2_bytes", "l2_gb_per_s")

# As `spelling` leaves them. The long ones are what drivers report.
_ALIASES = {
    "a100": ("a100sxm", "a100sxm4", "a10080gb", "a100sxm80gb", "a100sxm480gb"),
    "b200": ("b200sxm",),
    "gfx1151": ("8060s", "strixhalo"),
    "gfx1201": ("rx9070xt", "9070xt"),
    "h100-sxm": ("h100", "h100sxm5", "h10080gbhbm3"),
    "h200": ("h200sxm", "h200sxm5"),
    "mi250x": ("mi250xmi250",),
    "mi300x": ("mi300xoam", "mi300xvf"),
    "mi325x": ("mi325",),
    "mi350x": ("mi350",),
    "mi355x": ("mi355",),
    "rtx-4090": ("4090",),
    "rtx-5090": ("5090",),
    "rx-7900-xtx": ("7900xtx",),
}


@functools.cache
def profile_names() -> tuple[str, ...]:
    """The built-in profiles."""
    return tuple(sorted(path.stem for path in _CARDS.glob("*.toml")))


@functools.cache
def architecture_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _ARCHITECTURES.glob("*.toml")))


def profile_path(name: str) -> Path:
    return _CARDS / f"{name}.toml"


def user_folder() -> Path:
    """Where the user's own profiles are found by name."""
    if folder := os.environ.get("KIRIGEMM_PROFILE_DIR"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "kirigemm" / "gpus"


def user_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(user_folder().glob("*.toml"))}


def spelling(name: str) -> str:
    """A card's name without its maker, brand, case and punctuation."""
    return re.sub(r"nvidia|geforce|amd|instinct|radeon|graphics|[^a-z0-9]", "", name.lower())


def built_in_name(name: str) -> str | None:
    """The built-in profile that a card's name means, in any spelling. An architecture means its typical card."""
    return _by_spelling().get(spelling(name))


def typical_card(arch: str) -> str:
    """The profile that lends its constants to the other cards of an architecture."""
    return _architecture(arch)[0]


def profile(name: str | os.PathLike[str]) -> Gpu:
    """The card of that name, or in that TOML file."""
    if not isinstance(name, str | os.PathLike):
        raise InputTypeError(f"A GPU is named by a string such as 'h200', or by a profile's path, not by {name!r}.")
    if not isinstance(name, str) or name.lower().endswith(".toml") or os.sep in name:
        return _from_file(Path(os.path.expanduser(name)))
    known = built_in_name(name)
    if known == name:
        return _built_in(name)
    own = user_profiles()
    if name in own:
        return _from_file(own[name])
    if known is None:
        raise unknown_name("GPU", name, (*profile_names(), *own))
    return _built_in(known)


def changed(gpu: Gpu, changes: Mapping[str, Any], origin: str) -> Gpu:
    """`gpu` with other values, checked. It is no longer the card that was timed, unless `changes` say so."""
    fields = {name: _checks.checked(name, value) for name, value in changes.items()}
    if fields.get("arch", gpu.arch) != gpu.arch:
        raise InputError(f"arch cannot be changed from {gpu.arch}. Start from a card of that architecture.")
    return _assembled(vars(gpu), fields, origin)


def inherited(arch: str) -> dict[str, Any]:
    """The fields of a card that its profile need not give."""
    typical, fields = _architecture(arch)
    lenders = {"constants": _HOPPER, "tiled": typical}
    inherited = {**fields, "origins": dict(fields["origins"]), "cluster_capacity": (1,), "sm_count": 1}
    for name, lender in lenders.items():
        values = _built_in_fields(lender).get(name, {})
        inherited[name] = _FITTED[name](**values)
        inherited["origins"][name] = f"those of {lender}" if values else "the model's defaults"
    if arch == "sm_90":
        inherited |= {name: _built_in_fields(typical)[name] for name in ("cluster_capacity", "sm_count")}
    return inherited


@functools.cache
def _by_spelling() -> dict[str, str]:
    return {
        **{spelling(arch): typical_card(arch) for arch in architecture_names()},
        **{alias: name for name, aliases in _ALIASES.items() for alias in aliases},
        **{spelling(name): name for name in profile_names()},
    }


@functools.cache
def _architecture(arch: str) -> tuple[str, dict[str, Any]]:
    if arch not in architecture_names():
        raise unknown_name("arch", arch, architecture_names())
    table = tomllib.loads((_ARCHITECTURES / f"{arch}.toml").read_text(encoding="utf-8"))
    return table.pop("typical_card"), {name: _checks.checked(name, value) for name, value in table.items()}


@functools.cache
def _built_in_fields(name: str) -> dict[str, Any]:
    return _fields(profile_path(name).read_bytes())


@functools.cache
def _built_in(name: str) -> Gpu:
    return _card(name, _built_in_fields(name))


def _from_file(path: Path) -> Gpu:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the GPU profile {path}: {getattr(error, 'strerror', error)}.") from None
    try:
        return _from_content(path.stem, content)
    except InputError as error:
        raise FormatError(f"{path}: {error}") from None


@functools.lru_cache(64)  # the same record each time, since what is derived from one is cached by its identity
def _from_content(name: str, content: bytes) -> Gpu:
    return _card(name, _fields(content))


def _fields(content: bytes) -> dict[str, Any]:
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(f"A profile has at most {_MAX_FILE_BYTES:,} bytes.")
    try:
        table = tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"This is not TOML: {error}.") from None
    _checks.require(table, ["version"])
    version = table.pop("version")
    if type(version) is not int or version != VERSION:
        raise InputError(f"version is {version!r}, but this release reads version {VERSION}.")
    return {name: value if name == "base" else _checks.checked(name, value) for name, value in table.items()}


def _card(name: str, fields: Mapping[str, Any]) -> Gpu:
    fields = {"title": name, **fields, "name": name}
    if "base" not in fields:
        _checks.require(fields, _REQUIRED)
        return _assembled(inherited(fields["arch"]), fields, "its profile")
    base = fields.pop("base")
    if not isinstance(base, str) or not (known := built_in_name(base)):
        raise unknown_name("base", base, profile_names())
    if fields.get("arch", _built_in(known).arch) != _built_in(known).arch:
        raise InputError(f"arch is {fields['arch']}, but the base is {_built_in(known).arch}.")
    return _assembled(vars(_built_in(known)), fields, "its profile")


def _assembled(base: Mapping[str, Any], fields: Mapping[str, Any], origin: str) -> Gpu:
    """The record of checked `fields`, with the rest from `base`."""
    whole = {**base, "evidence": "datasheet", **fields}
    origins = {**base["origins"], **dict.fromkeys(fields.keys() - {"name", "title", "evidence", "arch"}, origin)}
    for name in _FITTED.keys() & fields.keys():
        known = [entry.name for entry in dataclasses.fields(base[name])]
        for key in fields[name].keys() - known:
            raise unknown_name(f"field of {name}", key, known)
        whole[name] = dataclasses.replace(base[name], **fields[name])
    if "cluster_capacity" not in fields and whole["sm_count"] != base["sm_count"]:
        whole["cluster_capacity"] = tuple(n * whole["sm_count"] // base["sm_count"] for n in base["cluster_capacity"])
        origins["cluster_capacity"] = "in proportion to sm_count"
    origins |= fields.get("origins", {})
    origins.pop("origins", None)
    gpu = Gpu(**{**whole, "origins": origins})
    _checks.check_together(gpu)
    return gpu
