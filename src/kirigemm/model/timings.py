"""The file that a sweep writes and the fit reads: gzipped CSV, under one line of JSON that says what was timed."""

import csv
import dataclasses
import gzip
import io
import itertools
import json
import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kirigemm.errors import FormatError
from kirigemm.kernels.hopper import Config
from kirigemm.problem import Problem

_FORMAT, _VERSION = "kirigemm timings", 1
_PROBLEM_COLUMNS = ("m", "n", "k", "batch", "dtype", "sparse", "out_dtype", "layout", "fast_accumulate")
_CONFIG_COLUMNS = tuple(field.name for field in dataclasses.fields(Config))
_WORDS, _FLAGS = ("dtype", "out_dtype", "layout", "multicast"), ("sparse", "fast_accumulate", "swap")


@dataclass(frozen=True)
class Timings:
    """Measured times of the Hopper family."""

    card: str  # the driver's name for it
    profile: str
    cluster_capacity: tuple[int, ...]
    date: str
    code: str  # the hash of the kernels that were timed
    times_us: dict[Problem, dict[Config, float]]


def write(timings: Timings, path: Path) -> None:
    stamp = {field.name: getattr(timings, field.name) for field in dataclasses.fields(timings)[:-1]}
    text = io.StringIO()
    print("#", json.dumps({"format": _FORMAT, "version": _VERSION, **stamp}), file=text)
    rows = csv.writer(text, lineterminator="\n")
    rows.writerow((*_PROBLEM_COLUMNS, *_CONFIG_COLUMNS, "us"))
    for problem, times_us in timings.times_us.items():
        for config, us in times_us.items():
            fields = (*(getattr(problem, name) for name in _PROBLEM_COLUMNS), *dataclasses.astuple(config))
            rows.writerow([*(int(value) if isinstance(value, bool) else value for value in fields), f"{us:.4g}"])
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(gzip.compress(text.getvalue().encode(), mtime=0))
    partial.replace(path)


def read(path: Path) -> Timings:
    try:
        with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
            stamp = json.loads(file.readline().removeprefix("#"))
            kind = (stamp.pop("format"), stamp.pop("version"))
            if kind != (_FORMAT, _VERSION):
                raise ValueError(f"it says it is {kind[0]!r}, version {kind[1]!r}")
            times_us: dict[Problem, dict[Config, float]] = {}
            for fields, rows in itertools.groupby(csv.DictReader(file), lambda row: _fields(row, _PROBLEM_COLUMNS)):
                by_config = times_us.setdefault(Problem(**fields), {})
                for row in rows:
                    if not 0 < (us := float(row["us"])) < math.inf:
                        raise ValueError(f"{row['us']} is not a positive time")
                    by_config[Config(**_fields(row, _CONFIG_COLUMNS))] = us
            return Timings(**{**stamp, "cluster_capacity": tuple(stamp["cluster_capacity"])}, times_us=times_us)
    except (OSError, csv.Error, EOFError, ValueError, KeyError, TypeError, AttributeError, zlib.error) as error:
        raise FormatError(f"Cannot read {path} as {_FORMAT}, version {_VERSION}: {error}") from error


def _fields(row: dict[str, str], names: Sequence[str]) -> dict[str, Any]:
    return {name: row[name] if name in _WORDS else (bool if name in _FLAGS else int)(int(row[name])) for name in names}
