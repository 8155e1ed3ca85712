"""`kirigemm forecast` and `kirigemm precompile`."""

import collections
import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from kirigemm import jit, workloads
from kirigemm.cli.choices import SparseFlag
from kirigemm.cli.machine import card
from kirigemm.cli.output import JsonFlag, check_outputs, print_json, print_table
from kirigemm.errors import UnsupportedError
from kirigemm.workloads import _precompile
from kirigemm.workloads._summary import tables

File = Annotated[Path, typer.Argument(metavar="FILE", help="A list of shapes, a config.json, a trace or a BLAS log.")]
GpuNames = Annotated[
    list[str] | None, typer.Option("--gpu", metavar="NAME", help="One of `kirigemm gpus`; may repeat. By default, all.")
]
Tokens = Annotated[int | None, typer.Option(metavar="COUNT", help="For a config.json: the tokens in one pass.")]
Tp = Annotated[int, typer.Option(metavar="COUNT", help="For a config.json: the GPUs in tensor parallelism.")]
Unfused = Annotated[bool, typer.Option("--unfused", help="For a config.json: keep q, k, v and gate, up apart.")]
Order = Annotated[
    str | None, typer.Option(metavar="row|column", help="For a list of shapes: column means that n is the tokens.")
]
DTypeName = Annotated[str | None, typer.Option(metavar="TYPE", help="Take every GEMM as bf16 or as fp16.")]


def forecast(
    file: File,
    gpus: GpuNames = None,
    tokens: Tokens = None,
    tp: Tp = 1,
    unfused: Unfused = False,
    order: Order = None,
    dtype: DTypeName = None,
    top: Annotated[int, typer.Option(min=1, metavar="COUNT", help="How many GEMMs each table lists.")] = 40,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write every GEMM to a CSV file.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a report with charts.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict the time of all the GEMMs in a file. Nothing is run."""
    check_outputs(csv, html, inputs=[file])
    workload = workloads.read(file, tokens=tokens, tp=tp, fused=not unfused, order=order)
    result = workloads.forecast(workload, gpus or None, dtype=dtype)
    if csv:
        csv.write_text(result.to_csv(), encoding="utf-8")
    if html:
        html.write_text(result.to_html(), encoding="utf-8")
    if as_json:
        print_json(result.to_dict())
    else:
        _print_forecast(result, top)


def precompile(
    file: File,
    gpus: Annotated[
        list[str] | None,
        typer.Option("--gpu", metavar="NAME", help="One of `kirigemm gpus`; may repeat. By default, the card present."),
    ] = None,
    tokens: Tokens = None,
    tp: Tp = 1,
    unfused: Unfused = False,
    order: Order = None,
    dtype: DTypeName = None,
    sparse: SparseFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Compile the kernels for the GEMMs in a file into the cache."""
    cards = [card(name) for name in gpus] if gpus else [card(None)]
    workload = workloads.read(file, tokens=tokens, tp=tp, fused=not unfused, order=order)
    result = _precompile.precompile(workload, cards, dtype, sparse)
    if not result.kernels:
        reasons = "; ".join(list(dict.fromkeys(result.skipped.values()))[:5])
        raise UnsupportedError(f"{file}: None of its GEMMs can be compiled: {reasons}.")
    if as_json:
        skipped = [gemm._asdict() | {"reason": reason} for gemm, reason in result.skipped.items()]
        print_json(result._asdict() | {"skipped": skipped, "cache": str(jit.cache_dir())})
        return
    _escape_what_cannot_be_printed()
    print(f"{result.kernels} kernels are in {jit.cache_dir()}; {result.compiled} of them had to be compiled.")
    for reason, count in collections.Counter(result.skipped.values()).most_common():
        print(f"Skipped {count:,} of the GEMMs: {reason}.")
    for note in result.notes:
        print(note)


def _escape_what_cannot_be_printed() -> None:
    """A file's names may lie outside the terminal's encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _print_forecast(result: workloads.Forecast, top: int) -> None:
    _escape_what_cannot_be_printed()
    print(f"{result.file}: {result.format}")
    for table in tables(result, top):
        print(f"\n{table.title}\n")
        print_table(table.columns, table.rows, fold=False)
        if table.footer:
            print(table.footer)
    print("", *(total.basis for total in result.totals), *result.notes, sep="\n")
