"""A forecast as tables for people, which the terminal and the report both show."""

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from kirigemm.workloads._forecast import Basis, Forecast, Row

_NO_FAMILY = "none of ours"


class Table(NamedTuple):
    title: str
    columns: dict[str, str]  # each heading, with the format of its numbers or "" for text
    rows: list[tuple[object, ...]]
    footers: tuple[str, ...] = ()


def costliest(forecast: "Forecast", gpu: str) -> list["Row"]:
    """One card's priced GEMMs, by their total time."""
    rows = (row for row in forecast.gemms if row.gpu == gpu and not row.not_priced)
    return sorted(rows, key=lambda row: -(row.total_us or 0))


def on_card(forecast: "Forecast", gpu: str, top: int) -> Iterator[Table]:
    """Its priced GEMMs, and then any others."""
    if rows := costliest(forecast, gpu):
        table = _gemms(f"On {gpu}", rows, top, _PRICED, "time_share", "the time")
        reasons = collections.Counter(
            (figure, reason)
            for row in rows
            for figure, reason in (("FP8", row.fp8_not_priced), ("2:4", row.sparse_not_priced))
            if reason
        )
        absent = (f"No {figure} gain for {count:,} of {len(rows):,}: {why}" for (figure, why), count in reasons.items())
        yield table._replace(footers=(*table.footers, *absent))
    if rows := [row for row in forecast.gemms if row.gpu == gpu and row.not_priced]:
        rows.sort(key=lambda row: -row.flops_share)
        yield _gemms(f"Not priced on {gpu}, and not in its totals", rows, top, _NOT_PRICED, "flops_share", "the FLOPs")


def overall(forecast: "Forecast") -> Iterator[Table]:
    yield Table(
        "Totals",
        {heading: spec for heading, (_, spec) in _TOTALS.items()},
        [tuple(getattr(total, field) for field, _ in _TOTALS.values()) for total in forecast.totals],
    )
    parts = [(total.gpu, part) for total in forecast.totals for part in total.basis]
    if parts:
        typical = (
            f"Where the kernels are {_NO_FAMILY}, kirigemm cannot run the GEMM, and the time is a typical kernel's."
        )
        yield Table(
            "What the totals rest on",
            {"GPU": "", "total": "", "share": ".1%", "kernels": "", "evidence": "", "median error of one GEMM": ""},
            [(gpu, *_grounds(part)) for gpu, part in parts],
            (typical,) * any(part.kernel_family is None for _, part in parts),
        )


def _grounds(part: "Basis") -> tuple[object, ...]:
    error = "not measured" if part.median_error is None else f"{part.median_error:.1%} against {part.measured_against}"
    return part.figure, part.time_share, part.kernel_family or _NO_FAMILY, part.evidence, error


def _gemms(title: str, rows: list["Row"], top: int, columns: "_Columns", share: str, whole: str) -> Table:
    listed, rest = rows[:top], rows[top:]
    used = {heading: column for heading, column in columns.items() if heading != "name" or any(r.name for r in listed)}
    rest_share = sum(getattr(row, share) for row in rest)
    return Table(
        title,
        {heading: spec for heading, (_, spec) in used.items()},
        [tuple(_value(row, field) for field, _ in used.values()) for row in listed],
        (f"And {len(rest):,} more, with {rest_share:.1%} of {whole}. The CSV and the JSON list all.",) * bool(rest),
    )


def _value(row: "Row", field: str) -> object:
    if field == "kernel_family":
        return row.kernel_family or _NO_FAMILY
    return getattr(row.gemm if field.endswith("_text") else row, field)


_Columns = dict[str, tuple[str, str]]  # each heading, with its field and format
_GEMM: _Columns = {
    "name": ("name", ""),
    "MxNxK": ("_shape_text", ""),
    "type": ("_kind_text", ""),
    "calls": ("count", ","),
}
_PRICED = _GEMM | {
    "us a call": ("latency_us", ",.1f"),
    "share": ("time_share", ".1%"),
    "TFLOP/s": ("tflops", ",.1f"),
    "bound by": ("bound", ""),
    "FP8 gain": ("fp8_gain", ".2f"),
    "2:4 gain": ("sparse_gain", ".2f"),
    "kernels": ("kernel_family", ""),
    "config": ("config", ""),
}
_NOT_PRICED = _GEMM | {"of the FLOPs": ("flops_share", ".1%"), "reason": ("not_priced", "")}
_TOTALS: _Columns = {
    "GPU": ("gpu", ""),
    "FLOPs priced": ("priced_flops_share", ".1%"),
    "us": ("total_us", ",.1f"),
    "TFLOP/s": ("tflops", ",.1f"),
    "roofline us": ("roofline_us", ",.1f"),
    "FP8 us": ("fp8_total_us", ",.1f"),
    "FP8 gain": ("fp8_gain", ".2f"),
    "2:4 us": ("sparse_total_us", ",.1f"),
    "2:4 gain": ("sparse_gain", ".2f"),
}
