"""Writes a card as a profile."""

import dataclasses
import json
from collections.abc import Mapping
from math import isclose
from pathlib import Path
from typing import Any

from kirigemm.files import replacing
from kirigemm.hardware import _checks, profiles
from kirigemm.hardware.gpu import Gpu


def to_dict(gpu: Gpu) -> dict[str, Any]:
    """Every field, in the types of JSON."""
    fields = {name: getattr(gpu, name) for name in ("name", *_checks.FIELDS)}
    fields["instructions"] = [
        {**each._asdict(), "types": [dtype.name for dtype in each.types]} for each in gpu.instructions
    ]
    return {**fields, "constants": dataclasses.asdict(gpu.constants), "tiled": dataclasses.asdict(gpu.tiled)}


def to_toml(gpu: Gpu) -> str:
    """A profile that reads back as `gpu`. It leaves out what a card of its architecture has anyway."""
    fields = to_dict(gpu)
    required = {name: fields[name] for name in profiles.required_on(gpu.arch)}
    if gpu.llc_bytes:
        required["llc_gb_per_s"] = gpu.llc_gb_per_s
    plain = to_dict(profiles.assembled({"name": "", "title": "", **required}, ""))
    own = {name: fields[name] for name in _checks.FIELDS if name in required or fields[name] != plain[name]}
    own.pop("origins", None)
    if gpu.arch not in profiles.architecture_names():
        own["like"] = profiles.nearest_architecture(gpu.arch)

    tables: dict[str, dict[str, Any]] = {"origins": {}}
    for name in ("tiled", "constants"):
        tables[name] = {key: each for key, each in own.pop(name, {}).items() if not isclose(each, plain[name][key])}
    for name, origin in gpu.origins.items():
        if name in own or tables.get(name):
            tables["origins"].setdefault(origin, []).append(name)
    lines = _pairs({"version": profiles.VERSION, **own})
    for name, table in tables.items():
        lines += ["", f"[{name}]", *_pairs(table)] if table else []
    return "\n".join(lines) + "\n"


def write(gpu: Gpu, path: Path) -> None:
    """Replaces the file whole, so that a reader never sees a part of it."""
    with replacing(path) as draft:
        draft.write_text(to_toml(gpu), encoding="utf-8")


def _pairs(table: Mapping[str, Any]) -> list[str]:
    return [f"{key if key.isidentifier() and key.isascii() else _toml(key)} = {_toml(table[key])}" for key in table]


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(_pairs(value)) + " }"
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return "[\n" + "".join(f"    {_toml(each)},\n" for each in value) + "]"
    # TOML spells the rest as JSON does, but for one control character.
    return json.dumps(value, ensure_ascii=False, default=float).replace("\x7f", "\\u007f")
