"""The file that a sweep writes and the fit reads: gzipped CSV, under one line of JSON that says what was timed."""

import csv
import dataclasses
import gzip
import io
import json
import math
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

from kirigemm.errors import FormatError
from kirigemm.kernels.hopper import Config
from kirigemm.problem import Problem

_FORMAT, _VERSION = "kirigemm timings", 1
_COLUMNS = ("m", "n", "k", "sparse", *(field.name for field in dataclasses.fields(Config)), "us")


@dataclass(frozen=True)
class Timings:
    """Measured times of bf16 products."""

    card: str  # the driver's name for it
    profile: str
    cluster_capacity: tuple[int, ...]
    date: str
    kernels: dict[str, str]  # the hash of each tile's code
    times_us: dict[Problem, dict[Config, float]]


def write(timings: Timings, path: Path) -> None:
    stamp = {field.name: getattr(timings, field.name) for field in dataclasses.fields(timings)[:-1]}
    text = io.StringIO()
    print("#", json.dumps({"format": _FORMAT, "version": _VERSION, **stamp}), file=text)
    rows = csv.writer(text, lineterminator="\n")
    rows.writerow(_COLUMNS)
    for problem, times_us in timings.times_us.items():
        for config, us in times_us.items():
            fields = (problem.m, problem.n, problem.k, problem.sparse, *dataclasses.astuple(config))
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
            for row in csv.DictReader(file):
                sizes = {name: int(row[name]) for name in _COLUMNS if name not in ("multicast", "us")}
                problem = Problem(sizes.pop("m"), sizes.pop("n"), sizes.pop("k"), sparse=bool(sizes.pop("sparse")))
                config = Config(swap=bool(sizes.pop("swap")), multicast=row["multicast"], **sizes)
                if not 0 < (us := float(row["us"])) < math.inf:
                    raise ValueError(f"{row['us']} is not a positive time")
                times_us.setdefault(problem, {})[config] = us
            return Timings(**{**stamp, "cluster_capacity": tuple(stamp["cluster_capacity"])}, times_us=times_us)
    except (OSError, csv.Error, EOFError, ValueError, KeyError, TypeError, AttributeError, zlib.error) as error:
        raise FormatError(f"Cannot read {path} as {_FORMAT}, version {_VERSION}: {error}") from error
