"""What a forecast holds, and the forms in which it is saved."""

import csv
import dataclasses
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kirigemm.hardware import Gpu
from kirigemm.workloads._report import report
from kirigemm.workloads._workload import Gemm

FORMAT_VERSION = 1
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One distinct GEMM on one card: as given, in FP8 and in 2:4. Each has its figures, or a reason in `not_priced`."""

    gpu: str
    name: str
    m: int
    n: int
    k: int
    batch: int
    dtype: str
    w_dtype: str
    out_dtype: str | None
    x_layout: str
    w_layout: str
    bias: bool
    scale_block: int
    count: int
    flops_share: float
    total_us: float | None = None
    time_share: float | None = None
    tflops: float | None = None

    latency_us: float | None = None  # of one call
    bound: str | None = None
    config: str | None = None
    kernel_family: str | None = None  # None beside a time: no kernel of kirigemm's runs it
    evidence: str | None = None
    median_error: float | None = None  # None beside a time: never measured
    not_priced: str | None = None

    fp8_gain: float | None = None
    fp8_latency_us: float | None = None
    fp8_bound: str | None = None
    fp8_config: str | None = None
    fp8_kernel_family: str | None = None
    fp8_evidence: str | None = None
    fp8_median_error: float | None = None
    fp8_not_priced: str | None = None

    sparse_gain: float | None = None
    sparse_latency_us: float | None = None
    sparse_bound: str | None = None
    sparse_config: str | None = None
    sparse_kernel_family: str | None = None
    sparse_evidence: str | None = None
    sparse_median_error: float | None = None
    sparse_not_priced: str | None = None

    @property
    def gemm(self) -> Gemm:
        return Gemm(*(getattr(self, name) for name in Gemm._fields))


@dataclass(frozen=True)
class Basis:
    """What a part of one total rests on."""

    figure: str  # "as given", "FP8" or "2:4"
    time_share: float
    kernel_family: str | None
    evidence: str
    median_error: float | None
    measured_against: str | None


@dataclass(frozen=True, kw_only=True)
class Total:
    """The sums over one card's priced GEMMs. One is None if no GEMM has that figure."""

    gpu: str
    priced_flops_share: float
    total_us: float | None = None
    tflops: float | None = None
    roofline_us: float | None = None  # which no library can beat
    fp8_total_us: float | None = None
    fp8_gain: float | None = None
    sparse_total_us: float | None = None
    sparse_gain: float | None = None
    basis: tuple[Basis, ...]


@dataclass(frozen=True)
class Forecast:
    file: str
    format: str
    gemms: tuple[Row, ...]
    totals: tuple[Total, ...]
    notes: tuple[str, ...]
    _cards: Mapping[str, Gpu] = dataclasses.field(repr=False, compare=False)  # for the report's charts

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "file": self.file,
            "format": self.format,
            "gemms": [dict(vars(row)) for row in self.gemms],
            "totals": [vars(total) | {"basis": [dict(vars(part)) for part in total.basis]} for total in self.totals],
            "notes": list(self.notes),
        }

    def to_csv(self) -> str:
        out = io.StringIO()
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow([*(field.name for field in dataclasses.fields(Row)), "csv_version"])
        writer.writerows([*map(csv_cell, vars(row).values()), FORMAT_VERSION] for row in self.gemms)
        return out.getvalue()

    def to_html(self) -> str:
        return report(self)


def csv_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return f"{value:.6g}" if isinstance(value, float) else value
