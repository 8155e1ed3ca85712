"""`kirigemm bench`."""

import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from kirigemm.bench import results, suite
from kirigemm.bench.results import LABELS, OURS, PAIRS, Result
from kirigemm.cli.choices import DTypeName
from kirigemm.cli.output import JsonFlag, check_outputs, console, print_json, print_table
from kirigemm.dtypes import as_dtype
from kirigemm.errors import KirigemmError, UnavailableError


def bench(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(metavar="SHAPE", help="MxNxK, 'suite' (the default: 48 LLM shapes) or 'other' (13 more)."),
    ] = None,
    dtype: DTypeName = "bf16",
    sparse: Annotated[bool, typer.Option("--sparse", help="Also time 2:4, against cuBLAS and cuSPARSELt.")] = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a row for each shape.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the speeds, as .png, .svg or .pdf.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the model's picks against cuBLAS on this machine's GPU."""
    groups, dtype = suite.grouped(shapes or ["suite"]), as_dtype(dtype).name
    check_outputs(csv, plot)
    if plot:
        require("matplotlib")
        from kirigemm.bench import plot as drawing

        drawing.check_format(plot)
    require("torch")
    from kirigemm.bench import peers

    stamp, measured = peers.stamp(dtype, sparse), []
    for result in _with_progress(peers.measure(groups, dtype, sparse), len(groups)):
        measured.append(result)
        if csv:  # after every shape, so that an interrupted run keeps what it measured
            results.write_csv(csv, measured, stamp)
    if as_json:
        print_json(results.to_dict(measured, stamp))
    else:
        _print_report(measured, stamp)
    if plot and results.summarise(measured):
        drawing.save(plot, measured, stamp)
    if failed := sum(any(name in result.failures for name in OURS) for result in measured):
        raise KirigemmError(f"Our own product failed on {failed} of {len(measured)} shapes.")


def require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UnavailableError(f"This needs {package}, which is not installed. Run `pip install {package}`.")


def _with_progress(measuring: Iterator[Result], total: int) -> Iterator[Result]:
    from rich.progress import Progress  # slow to import, and the other commands do without

    log = console(stderr=True)
    with Progress(console=log, transient=True, disable=not log.is_terminal) as bar:
        for done, result in enumerate(bar.track(measuring, total, description="Timing"), start=1):
            if not log.is_terminal:
                print(f"[{done}/{total}] {_name(result.shape)}", file=sys.stderr)
            for name, reason in result.failures.items():
                log.print(f"{LABELS[name]} failed on {_name(result.shape)}: {reason}")
            yield result


def _print_report(measured: Sequence[Result], stamp: Mapping[str, str]) -> None:
    summaries = results.summarise(measured)
    names = [name for name in LABELS if any(name in {*r.times_us, *r.failures} for r in measured)]
    pairs = [pair for pair in PAIRS if set(pair) <= set(names)]
    print(", ".join(f"{name} {value}" for name, value in stamp.items()), end="\n\n")
    print_table(
        {
            "M x N x K": ">",
            **{f"{LABELS[name]}\nus": ",.1f" for name in names},
            **{f"{ours} over\n{LABELS[peer]}": ".2f" for ours, peer in pairs},
        },
        ((_name(r.shape), *map(r.times_us.get, names), *(r.speed(*pair) for pair in pairs)) for r in measured),
    )
    if not summaries:
        return
    groups = list(dict.fromkeys(result.group for result in measured))
    print("\nTimes as fast, as geometric means\n")
    print_table(
        {"": "", "shapes": "d", **dict.fromkeys((*groups, "worst"), ".3f"), "at": ""},
        ((s.title, s.shapes, *map(s.means.get, groups), s.worst, _name(s.worst_shape)) for s in summaries),
    )


def _name(shape: suite.Shape) -> str:
    return "x".join(map(str, shape))
