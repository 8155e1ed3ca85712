"""Holds the model against public timings of the vendors' own kernels, and fits a card's level to them."""

import csv
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kirigemm.calibration import fit
from kirigemm.errors import FormatError
from kirigemm.hardware import Gpu
from kirigemm.hardware.constants import DEFAULTS
from kirigemm.model import library, pricing, selection
from kirigemm.model.menu import Menus
from kirigemm.model.pricing import Shape, Vector
from kirigemm.problem import Limits, Problem

Times = list[tuple[Problem, float]]

# The best time of each shape says how fast the card is, but little of how kernels differ.
LEVEL = ("launch_us", "dram_share", "clock_share", "pj_per_flop", "l2_pj_per_byte", "l2_share")
_OVERHEADS = [f"library_{name}" for name in ("step_cycles", "tile_cycles", "instruction_cycles", "turnaround_cycles")]

_WEIGHT = 12  # of a whole table, against the prior that holds each constant near its default


class PublicTable(NamedTuple):
    card: str
    file: str
    rows: Mapping[str, str]  # what the table's rows hold in these columns
    fields: Mapping[str, Any] = {}  # of its problems
    casts_x: bool = False  # the times include quantising x
    held: Mapping[str, float] = {}  # constants of which the table says too little
    freed: tuple[str, ...] = ()  # beyond LEVEL, where cross-validation within the fitted half asked for them


_NO_L2_QUEUE = {"l2_queue_share": 0.0}  # for the tables whose fitted halves are further off with Hopper's
_RECENT: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp8": {"dtype": "e4m3"},
    "fp8_block": {"dtype": "e4m3", "scale_block": 128},
    "nvfp4": {"dtype": "e2m1", "scale_block": 16},
}
TABLES = {
    "a100": PublicTable("a100", "vendor-library-bf16.csv", {"device": "NVIDIA A100-SXM4-80GB"}, held=_NO_L2_QUEUE),
    "l40s": PublicTable("l40s", "vendor-library-bf16.csv", {"device": "NVIDIA L40S"}, freed=("reread_share",)),
    "h100-sxm": PublicTable("h100-sxm", "vendor-library-bf16.csv", {"device": "NVIDIA H100 80GB HBM3"}),
    # Its weights are all under 20 MB. x is taken to be cold, and DRAM to give the 0.75 of Origami's microbenchmarks.
    # Its kernels are too slow to meet the power limit, so a round figure stands for their energy.
    "mi300x": PublicTable(
        "mi300x",
        "aiter_gfx942_fp8_blockscale_glm5_1.csv",
        {"gfx": "gfx942", "cu_num": "304"},
        {"dtype": "e4m3fnuz", "scale_block": 128},
        held={"dram_share": 0.825, "x_kept_share": 0.001, "out_kept_share": 0.001, "pj_per_flop": 1.0, **_NO_L2_QUEUE},
        freed=("reread_share", "pipeline_dram_share", "store_bytes_per_cycle"),
    ),
    "mi355x": PublicTable("mi355x", "aiter_gfx950_bf16_dsv4.csv", {"gfx": "gfx950"}, freed=("store_bytes_per_cycle",)),
    **{
        f"{card} {name}".removesuffix(" bf16"): PublicTable(
            card, "vendor-library-b200-h200.csv", {"gpu": card, "dtype": name}, fields, casts_x=True
        )
        for card in ("b200", "h200")
        for name, fields in _RECENT.items()
        if (card, name) != ("h200", "nvfp4")
    },
}
FITTED = ("a100", "l40s", "mi300x", "mi355x", "b200", "h200")


class Errors(NamedTuple):
    """Holds medians of |predicted / measured - 1|."""

    library: float
    select: float
    roofline: float


def read(folder: Path, name: str) -> tuple[Times, Times]:
    """Gives a table's timings in two halves, which share no (n, k): one to fit to, and one held out."""
    table, times = TABLES[name], []
    try:
        with (folder / table.file).open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                if all(row[column] == value for column, value in table.rows.items()):
                    m, n, k = (int(row.get(side) or row[side.upper()]) for side in "mnk")
                    times.append((Problem(m, n, k, **table.fields), float(row["us"])))
    except (OSError, KeyError, ValueError) as error:
        raise FormatError(f"Cannot read {folder / table.file} as a table of timings: {error!r}") from error
    weights = sorted({(problem.n, problem.k) for problem, _ in times}, key=lambda sizes: (sizes[0] * sizes[1], sizes))
    fitted = set(weights[::2])
    return [t for t in times if (t[0].n, t[0].k) in fitted], [t for t in times if (t[0].n, t[0].k) not in fitted]


def errors(gpu: Gpu, name: str, times: Times) -> Errors:
    ratios = [priced.ratios({}) for priced in _Priced.of(gpu, TABLES[name], times)]
    ratios.append(np.array([gpu.roofline_us(problem) / us for problem, us in times]))
    return Errors(*(float(np.median(abs(each - 1))) for each in ratios))


def fitted_level(gpu: Gpu, times: Times) -> dict[str, float]:
    """Fits a few constants to the card's table, with the rest at their defaults.

    Hopper's rates come from kirigemm's own kernels, so there it fits only the library's overheads. On Blackwell the
    portable kernels stay far from a library's speed, so there too only the library's price counts.
    """
    table, has_tma = TABLES[gpu.name], gpu.arch in ("sm_90", "sm_100")
    names = _OVERHEADS if gpu.arch == "sm_90" else [*LEVEL, *table.freed, *_OVERHEADS]
    prices = _Priced.of(gpu, table, times)[: 1 if has_tma else 2]

    def residuals(level: Mapping[str, float]) -> Vector:
        logs = np.log(np.concatenate([priced.ratios({**DEFAULTS, **table.held, **level}) for priced in prices]))
        return fit.softened(logs) / math.sqrt(len(logs) / _WEIGHT)

    return {**fit.fit(residuals, {name: DEFAULTS[name] for name in names if name not in table.held}, 25), **table.held}


class _Priced:
    """Prices a table's problems on one set of menus, with any of the card's constants changed."""

    def __init__(self, menus: Menus, gpu: Gpu, table: PublicTable, times: Times) -> None:
        self._gpu, self._table, self._times = gpu, table, times
        self._menus = [menus.at(problem) for problem, _ in times]

    @classmethod
    def of(cls, gpu: Gpu, table: PublicTable, times: Times) -> tuple["_Priced", "_Priced"]:
        """Gives the library's prices, and those of `select`."""
        kind = times[0][0].kind
        own = selection.selector_for(kind, gpu, None, Limits()).routes[0]
        return cls(library.library_menu(kind, gpu, Limits()), gpu, table, times), cls(own, gpu, table, times)

    def ratios(self, constants: Mapping[str, float]) -> Vector:
        gpu = dataclasses.replace(self._gpu, constants={**self._gpu.constants, **constants})
        changed = {menu: menu.native.on(pricing.card(gpu)) for menu in set(self._menus)}
        kernels_us = [
            changed[menu].best(*Shape.of(p)).latency_us for menu, (p, _) in zip(self._menus, self._times, strict=True)
        ]
        casts_us = [self._table.casts_x and library.cast_us(problem, gpu) for problem, _ in self._times]
        ratios: Vector = np.add(kernels_us, casts_us) / [us for _, us in self._times]
        return ratios
