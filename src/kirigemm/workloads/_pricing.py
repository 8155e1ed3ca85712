"""Asks the model about each GEMM of a workload, on each card, and adds up."""

import csv
import dataclasses
import io
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kirigemm import hardware, selection
from kirigemm.dtypes import BF16, FP16, as_dtype
from kirigemm.errors import InputError
from kirigemm.problem import MAX_SIZE, Problem
from kirigemm.workloads._reading import read
from kirigemm.workloads._report import report
from kirigemm.workloads._workload import Gemm, Workload

FORMAT_VERSION = 1
# The median error of one GEMM's time, dense and 2:4, on shapes that the fit has not seen: see docs/performance.md.
_MEDIAN_ERRORS = {"h200": (0.044, 0.040)}
_PRICED_TYPES = tuple(dtype.name for dtype in (BF16, FP16))
_ALIGNED_ELEMENTS = 8
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One distinct GEMM on one card. Predictions are None where `not_priced` gives a reason."""

    gpu: str
    name: str
    m: int
    n: int
    k: int
    batch: int
    dtype: str | None
    w_dtype: str | None
    out_dtype: str | None
    x_layout: str
    w_layout: str
    bias: bool
    count: int
    flops_share: float
    latency_us: float | None = None  # of one call
    total_us: float | None = None
    time_share: float | None = None
    tflops: float | None = None
    bound: str | None = None
    config: str | None = None
    sparse_latency_us: float | None = None
    sparse_gain: float | None = None
    sparse_config: str | None = None
    kernel_family: str | None = None
    evidence: str | None = None
    median_error: float | None = None
    sparse_median_error: float | None = None
    left_out: str | None = None  # work that the call does, and that the time does not hold
    not_priced: str | None = None


@dataclass(frozen=True, kw_only=True)
class Total:
    """The sum over one card's priced GEMMs. Times are None if there are none."""

    gpu: str
    priced_flops_share: float
    total_us: float | None
    tflops: float | None
    sparse_total_us: float | None
    sparse_gain: float | None
    kernel_family: str
    evidence: str
    median_error: float | None
    sparse_median_error: float | None

    @property
    def basis(self) -> str:
        """What the figures rest on, in a sentence."""
        known = f"{self.gpu}: kirigemm's {self.kernel_family} kernels; evidence: {self.evidence}."
        if self.median_error is None or self.sparse_median_error is None:
            return f"{known} The error on this card has not been measured."
        errors = f"{self.median_error:.1%} dense and {self.sparse_median_error:.1%} in 2:4"
        return f"{known} The median error of one GEMM's time, in bf16, is {errors}."


@dataclass(frozen=True)
class Forecast:
    file: str
    format: str
    gemms: tuple[Row, ...]
    totals: tuple[Total, ...]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "file": self.file,
            "format": self.format,
            "gemms": [dict(vars(row)) for row in self.gemms],
            "totals": [dict(vars(total)) for total in self.totals],
            "notes": list(self.notes),
        }

    def to_csv(self) -> str:
        out = io.StringIO()
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow([*(field.name for field in dataclasses.fields(Row)), "csv_version"])
        writer.writerows([*map(_cell, vars(row).values()), FORMAT_VERSION] for row in self.gemms)
        return out.getvalue()

    def to_html(self) -> str:
        return report(self)


def forecast(
    workload: Workload | str | os.PathLike[str], gpus: str | Iterable[str] | None = None, *, dtype: object = None
) -> Forecast:
    """Prices a workload, or the file at a path, on the named cards or on all. `dtype` replaces the file's types."""
    gpus = hardware.profile_names() if gpus is None else gpus
    names = [gpus] if isinstance(gpus, str) or not isinstance(gpus, Iterable) else gpus
    cards = list(dict.fromkeys(map(hardware.profile, names)))
    if not cards:
        raise InputError(f"Name at least one GPU: {', '.join(hardware.profile_names())}.")
    workload = typed(workload if isinstance(workload, Workload) else read(workload), dtype)
    rows: list[Row] = []
    totals = []
    for card in cards:
        card_rows, total = _on_card(workload, card)
        rows += card_rows
        totals.append(total)
    return Forecast(workload.file, workload.format, tuple(rows), tuple(totals), workload.notes)


def typed(workload: Workload, dtype: object) -> Workload:
    """With `dtype` for every type or, failing that, bf16 where the file gives none."""
    forced = None if dtype is None else as_dtype(dtype).name
    counts: dict[Gemm, int] = {}
    names: dict[Gemm, tuple[str, ...]] = {}
    for gemm, count in workload.counts.items():
        x_type = gemm.dtype or BF16.name
        out_type = gemm.out_dtype or (x_type if x_type in _PRICED_TYPES else None)
        key = gemm._replace(
            dtype=forced or x_type, w_dtype=forced or gemm.w_dtype or x_type, out_dtype=forced or out_type
        )
        counts[key] = counts.get(key, 0) + count
        names[key] = tuple(dict.fromkeys(names.get(key, ()) + workload.names.get(gemm, ())))
    notes = workload.notes
    if forced:
        notes += (f"Every GEMM is taken as {forced}, whatever the file says.",)
    elif any(gemm.dtype is None for gemm in workload.counts):
        notes += (f"Where the file gives no element type, {BF16.name} is assumed.",)
    return dataclasses.replace(workload, counts=counts, names=names, notes=notes)


def _on_card(workload: Workload, card: hardware.Gpu) -> tuple[list[Row], Total]:
    error, sparse_error = _MEDIAN_ERRORS.get(card.name, (None, None))
    basis: dict[str, Any] = {
        "kernel_family": "Hopper",
        "evidence": card.evidence,
        "median_error": error,
        "sparse_median_error": sparse_error,
    }
    counts = workload.counts
    refusals = {gemm: why_not_priced(gemm) for gemm in counts}
    choices = {
        gemm: [selection.select(Problem(gemm.m, gemm.n, gemm.k, gemm.dtype, sparse), card) for sparse in (False, True)]
        for gemm in counts
        if not refusals[gemm]
    }
    all_flops = sum(gemm.flops * count for gemm, count in counts.items())
    priced_flops = sum(gemm.flops * counts[gemm] for gemm in choices)
    total_us, sparse_us = (sum(pair[i].latency_us * counts[gemm] for gemm, pair in choices.items()) for i in (0, 1))
    rows = []
    for gemm, count in counts.items():
        fields: dict[str, Any] = {"not_priced": refusals[gemm]}
        if gemm in choices:
            dense, sparse = choices[gemm]
            fields = basis | {
                "latency_us": dense.latency_us,
                "total_us": dense.latency_us * count,
                "time_share": dense.latency_us * count / (total_us or 1),
                "tflops": gemm.flops / dense.latency_us / 1e6,
                "bound": dense.bound,
                "config": str(dense.config),
                "sparse_latency_us": sparse.latency_us,
                "sparse_gain": dense.latency_us / sparse.latency_us,
                "sparse_config": str(sparse.config),
                "left_out": _left_out(gemm),
            }
        name, share = ", ".join(workload.names[gemm]), gemm.flops * count / (all_flops or 1)
        rows.append(Row(gpu=card.name, name=name, count=count, flops_share=share, **gemm._asdict(), **fields))
    return rows, Total(
        gpu=card.name,
        priced_flops_share=priced_flops / (all_flops or 1),
        total_us=total_us or None,
        tflops=priced_flops / total_us / 1e6 if total_us else None,
        sparse_total_us=sparse_us or None,
        sparse_gain=total_us / sparse_us if total_us else None,
        **basis,
    )


def why_not_priced(gemm: Gemm) -> str | None:
    reasons = []
    if gemm.dtype != gemm.w_dtype:
        reasons.append(f"no kernel for {gemm.dtype} by {gemm.w_dtype}")
    elif gemm.dtype not in _PRICED_TYPES:
        reasons.append(f"no kernel for {gemm.dtype}")
    elif gemm.out_dtype != gemm.dtype:
        reasons.append(f"no kernel from {gemm.dtype} to {gemm.out_dtype}")
    if gemm.batch > 1:
        reasons.append("no kernel for a batch")
    if gemm.flops == 0:
        reasons.append("the product is empty")
    if max(gemm.m, gemm.n, gemm.k) > MAX_SIZE:
        reasons.append(f"a size is past the limit of {MAX_SIZE:,}")
    return "; ".join(reasons) or None


def _left_out(gemm: Gemm) -> str | None:
    ragged = gemm.k % _ALIGNED_ELEMENTS > 0
    parts = {
        "bias": gemm.bias,
        "copy of x": gemm.m > 1 and (ragged or gemm.x_layout != "mk"),
        "copy of w": gemm.n > 1 and (ragged or gemm.w_layout != "nk"),
    }
    return ", ".join(name for name, present in parts.items() if present) or None


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return f"{value:.6g}" if isinstance(value, float) else value
