"""The file that the Triton sweep writes: gzipped CSV, under one line of JSON that says what was timed.

Times are taken as `bench.timing` says, so the weights are cold. Configs that could not launch are left out.
"""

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
from typing import NamedTuple

from kirigemm.errors import FormatError
from kirigemm.kernels.triton import Config
from kirigemm.problem import Problem

_FORMAT, _VERSION = "kirigemm triton timings", 1
_CONFIG = ("block_m", "block_n", "block_k", "num_warps", "num_stages", "group_m", "split_k")


class Timed(NamedTuple):
    """One config on one problem, with what the compiler gave its kernel."""

    us: float
    registers: int  # of a thread
    spill_bytes: int  # of a thread
    smem_bytes: int


@dataclass(frozen=True)
class TritonTimings:
    card: str  # the driver's name for it
    profile: str
    triton: str  # its version
    date: str
    timed: dict[Problem, dict[Config, Timed]]


def write(timings: TritonTimings, path: Path) -> None:
    stamp = {field.name: getattr(timings, field.name) for field in dataclasses.fields(timings)[:-1]}
    text = io.StringIO()
    print("#", json.dumps({"format": _FORMAT, "version": _VERSION, **stamp}), file=text)
    rows = csv.writer(text, lineterminator="\n")
    rows.writerow(("m", "n", "k", "dtype", "layout", *_CONFIG, *Timed._fields))
    for problem, by_config in timings.timed.items():
        for config, timed in by_config.items():
            asked = (problem.m, problem.n, problem.k, problem.dtype, problem.layout)
            rows.writerow((*asked, *(getattr(config, name) for name in _CONFIG), f"{timed.us:.5g}", *timed[1:]))
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(gzip.compress(text.getvalue().encode(), mtime=0))
    partial.replace(path)


def read(path: Path) -> TritonTimings:
    try:
        with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
            stamp = json.loads(file.readline().removeprefix("#"))
            kind = (stamp.pop("format"), stamp.pop("version"))
            if kind != (_FORMAT, _VERSION):
                raise ValueError(f"it says it is {kind[0]!r}, version {kind[1]!r}")
            timed: dict[Problem, dict[Config, Timed]] = {}
            for row in csv.DictReader(file):
                m, n, k = (int(row[name]) for name in "mnk")
                # On Hopper, Triton leaves FP8 sums in the tensor cores unless it is told otherwise.
                problem = Problem(m, n, k, row["dtype"], layout=row["layout"], fast_accumulate=True)
                if not 0 < (us := float(row["us"])) < math.inf:
                    raise ValueError(f"{row['us']} is not a positive time")
                config = Config(*(int(row[name]) for name in _CONFIG))
                timed.setdefault(problem, {})[config] = Timed(us, *(int(row[name]) for name in Timed._fields[1:]))
            return TritonTimings(**stamp, timed=timed)
    except (OSError, csv.Error, EOFError, ValueError, KeyError, TypeError, AttributeError, zlib.error) as error:
        raise FormatError(f"Cannot read {path} as {_FORMAT}, version {_VERSION}: {error}") from error
