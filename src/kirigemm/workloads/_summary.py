"""A forecast as tables for people, which the terminal and the report both show."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from kirigemm.workloads._pricing import Forecast, Row


class Table(NamedTuple):
    title: str
    columns: dict[str, str]  # each heading, with the format of its numbers or "" for text
    rows: list[tuple[object, ...]]
    footer: str = ""
    gpu: str | None = None  # the card whose priced GEMMs it lists


def shape(row: "Row") -> str:
    return f"{row.m}x{row.n}x{row.k}"


def costliest(forecast: "Forecast", gpu: str) -> list["Row"]:
    """One card's priced GEMMs, by their total time."""
    rows = (row for row in forecast.gemms if row.gpu == gpu and not row.not_priced)
    return sorted(rows, key=lambda row: -(row.total_us or 0))


def tables(forecast: "Forecast", top: int) -> Iterator[Table]:
    for total in forecast.totals:
        if rows := costliest(forecast, total.gpu):
            yield _gemms(f"On {total.gpu}", rows, top, _PRICED, "time_share", "the time")._replace(gpu=total.gpu)
    rows = [row for row in forecast.gemms if row.not_priced and row.gpu == forecast.totals[0].gpu]
    if rows:
        rows.sort(key=lambda row: -row.flops_share)
        yield _gemms("Not priced, and not in the totals", rows, top, _NOT_PRICED, "flops_share", "the FLOPs")
    yield Table(
        "Totals",
        {heading: spec for heading, (_, spec) in _TOTALS.items()},
        [tuple(getattr(total, field) for field, _ in _TOTALS.values()) for total in forecast.totals],
    )


def _gemms(title: str, rows: list["Row"], top: int, columns: "_Columns", share: str, whole: str) -> Table:
    listed, rest = rows[:top], rows[top:]
    used = {heading: column for heading, column in columns.items() if any(_value(row, column[0]) for row in listed)}
    rest_share = sum(getattr(row, share) for row in rest)
    return Table(
        title,
        {heading: spec for heading, (_, spec) in used.items()},
        [tuple(_value(row, field) for field, _ in used.values()) for row in listed],
        f"And {len(rest):,} more, with {rest_share:.1%} of {whole}. The CSV and the JSON list all." if rest else "",
    )


def _value(row: "Row", field: str) -> object:
    return shape(row) if field == "shape" else getattr(row, field)


_Columns = dict[str, tuple[str, str]]  # each heading, with its field and format
_GEMM: _Columns = {"name": ("name", ""), "MxNxK": ("shape", ""), "type": ("dtype", ""), "calls": ("count", ",")}
_PRICED = _GEMM | {
    "us a call": ("latency_us", ",.1f"),
    "share": ("time_share", ".1%"),
    "TFLOP/s": ("tflops", ",.1f"),
    "bound by": ("bound", ""),
    "2:4 gain": ("sparse_gain", ".2f"),
    "left out": ("left_out", ""),
    "config": ("config", ""),
}
_NOT_PRICED = _GEMM | {"batch": ("batch", ","), "of the FLOPs": ("flops_share", ".1%"), "reason": ("not_priced", "")}
_TOTALS: _Columns = {
    "GPU": ("gpu", ""),
    "FLOPs priced": ("priced_flops_share", ".1%"),
    "dense us": ("total_us", ",.1f"),
    "TFLOP/s": ("tflops", ",.1f"),
    "2:4 us": ("sparse_total_us", ",.1f"),
    "2:4 gain": ("sparse_gain", ".2f"),
    "evidence": ("evidence", ""),
}
