"""A forecast as one HTML page, with no script and nothing to fetch."""

import math
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, tostring

from kirigemm import hardware, selection
from kirigemm.dtypes import as_dtype
from kirigemm.kernels.hopper.work import work
from kirigemm.problem import Problem
from kirigemm.workloads._charts import COLOURS, Axis, Plot, add, bars, decades, legend
from kirigemm.workloads._summary import Table, costliest, shape, tables

if TYPE_CHECKING:
    from kirigemm.workloads._pricing import Forecast, Row

_MAX_ROWS = 500
_MAX_BARS = 10
_TOKENS = tuple(2**power for power in range(15))
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 82rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.2rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: left; white-space: nowrap; border-bottom: 1px solid #8884 }
td:first-child { white-space: normal; min-width: 6rem; max-width: 18rem }
.number { text-align: right }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr)); gap: 1.5rem }
figure { margin: 0 0 1rem; min-width: 0 }
figure h3 { margin: 0 0 .5rem }
figcaption, .legend { font-size: 13px }
svg { width: 100%; font-size: 13px }
svg text { fill: currentColor }
.grid { stroke: #8884 }
.legend { display: flex; flex-wrap: wrap; gap: .3rem 1rem; list-style: none; margin: .4rem 0; padding: 0 }
.legend li { border-left: 1rem solid; padding-left: .35rem; min-width: 0 }
"""


def report(forecast: "Forecast") -> str:
    page = Element("html", lang="en")
    head, body = add(page, "head"), add(page, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'")
    add(head, "title", f"Forecast for {forecast.file}")
    add(head, "style", _STYLE)
    add(body, "h1", f"Forecast for {forecast.file}")
    add(body, "p", f"Format: {forecast.format}. Every time here is predicted by kirigemm's model. Nothing was run.")

    *details, totals = tables(forecast, _MAX_ROWS)
    add(body, "h2", totals.title)
    _table(body, totals)
    notes = add(body, "ul")
    for note in (*(total.basis for total in forecast.totals), *forecast.notes):
        add(notes, "li", note)
    for table in details:
        add(body, "h2", table.title)
        if table.gpu:
            card, rows = hardware.profile(table.gpu), costliest(forecast, table.gpu)
            charts = add(body, "div", class_="charts")
            _time_by_layer(charts, rows)
            _roofline(charts, rows[:_MAX_ROWS], card)
            _gain_against_tokens(charts, rows, card)
        _table(body, table)
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _table(parent: Element, table: Table) -> None:
    element = add(add(parent, "div", class_="scroll"), "table")
    kinds = ["number" if spec else "text" for spec in table.columns.values()]
    headings = add(element, "tr")
    for heading, kind in zip(table.columns, kinds, strict=True):
        add(headings, "th", heading, class_=kind)
    for row in table.rows:
        cells = add(element, "tr")
        for value, spec, kind in zip(row, table.columns.values(), kinds, strict=True):
            add(cells, "td", "-" if value is None else format(value, spec), class_=kind)
    if table.footer:
        add(parent, "p", table.footer)


def _figure(parent: Element, title: str) -> Element:
    figure = add(parent, "figure")
    add(figure, "h3", title)
    return figure


def _time_by_layer(parent: Element, rows: list["Row"]) -> None:
    layers: dict[str, list[float]] = {}
    for row in rows:
        times_us = layers.setdefault(row.name or shape(row), [0.0, 0.0])
        times_us[0] += row.total_us or 0
        times_us[1] += (row.sparse_latency_us or 0) * row.count
    groups = sorted(layers.items(), key=lambda group: -group[1][0])
    if len(groups) > _MAX_BARS + 1:
        rest = groups[_MAX_BARS:]
        groups[_MAX_BARS:] = [(f"{len(rest):,} others", [sum(times[i] for _, times in rest) for i in (0, 1)])]
    figure = _figure(parent, "Time by layer")
    bars(figure, "Time by layer", groups, "µs")
    legend(figure, ("dense", "2:4"))
    add(figure, "figcaption", "All the calls of each layer, or of each shape where the file names no layer.")


def _roofline(parent: Element, rows: list["Row"], card: hardware.Gpu) -> None:
    peak_tflops = 2 * card.sm_count * work(False, 1).macs_per_cycle * card.clock_mhz / 1e6
    dram_tb_per_s = card.dram_gb_per_s / 1e3
    ridge = peak_tflops / dram_tb_per_s
    intensities = [
        2 * row.m * row.n * row.k / (as_dtype(row.dtype).size_bytes * (row.m * row.k + row.n * row.k + row.m * row.n))
        for row in rows
    ]
    x = decades("FLOPs for each byte of x, w and the result", [*intensities, ridge])
    left, right = x.ticks[0], x.ticks[-1]
    y = decades("TFLOP/s", [*(row.tflops or 0 for row in rows), left * dram_tb_per_s, peak_tflops])
    figure = _figure(parent, "Roofline")
    plot = Plot(figure, "Roofline", x, y)
    plot.line([(left, left * dram_tb_per_s), (ridge, peak_tflops), (right, peak_tflops)], "currentColor")
    for row, intensity in zip(rows, intensities, strict=True):
        tip = f"{row.name} {shape(row)}: {row.tflops:,.1f} TFLOP/s, bound by {row.bound}".strip()
        plot.dot(intensity, row.tflops or 0, 3 + 8 * math.sqrt(row.time_share or 0), COLOURS[0], tip)
    add(
        figure,
        "figcaption",
        f"Dense GEMMs; a larger dot takes more of the time. The roof is DRAM's {dram_tb_per_s:g} TB/s, and the tensor "
        f"cores' {peak_tflops:,.0f} TFLOP/s at the boost clock. "
        "Activations that stay in L2 can lift a dot above the slope.",
    )


def _gain_against_tokens(parent: Element, rows: list["Row"], card: hardware.Gpu) -> None:
    weights: dict[tuple[int, int], Row] = {}
    for row in rows:
        if len(weights) < len(COLOURS):
            weights.setdefault((row.n, row.k), row)
    curves = {f"{row.name} {n}x{k}".strip(): [_gain(row, m, card) for m in _TOKENS] for (n, k), row in weights.items()}
    gains = [1.0, *(gain for curve in curves.values() for gain in curve)]
    quarters = range(math.floor(4 * min(gains)), math.floor(4 * max(gains)) + 2)
    figure = _figure(parent, "2:4 gain against tokens")
    y = Axis("Dense time over 2:4 time", [quarter / 4 for quarter in quarters], log=False)
    plot = Plot(figure, "2:4 gain against tokens", Axis("Tokens (M)", _TOKENS[::2]), y)
    plot.line([(_TOKENS[0], 1), (_TOKENS[-1], 1)], "#888")
    for (name, curve), colour in zip(curves.items(), COLOURS, strict=False):
        plot.line(zip(_TOKENS, curve, strict=True), colour)
        for m, gain in zip(_TOKENS, curve, strict=True):
            plot.dot(m, gain, 3, colour, f"{name} at M = {m:,}: {gain:.2f}")
    legend(figure, curves)
    add(figure, "figcaption", "The weights, as NxK, of the costliest GEMMs. Above 1, 2:4 is faster.")


def _gain(row: "Row", m: int, card: hardware.Gpu) -> float:
    dense, sparse = (selection.select(Problem(m, row.n, row.k, row.dtype, each), card) for each in (False, True))
    return dense.latency_us / sparse.latency_us
