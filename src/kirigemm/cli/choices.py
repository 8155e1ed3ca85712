"""`kirigemm select` and `kirigemm explain`."""

from typing import Annotated

import typer

from kirigemm import cards, hardware, runtime, selection
from kirigemm.cli.output import JsonFlag, print_json, print_table
from kirigemm.errors import UnavailableError, UnsupportedError
from kirigemm.problem import Problem

M = Annotated[int, typer.Argument(metavar="M", help="Rows of x: the tokens.")]
N = Annotated[int, typer.Argument(metavar="N", help="Rows of w: the output features.")]
K = Annotated[int, typer.Argument(metavar="K", help="Columns of both: the input features.")]
GpuName = Annotated[
    str | None, typer.Option(metavar="NAME", help="One of `kirigemm gpus`. By default, the card that is present.")
]
DTypeName = Annotated[str, typer.Option(metavar="TYPE", help="The element type: bf16 or fp16.")]
SparseFlag = Annotated[bool, typer.Option("--sparse", help="w is 2:4 sparse.")]


def select(
    m: M,
    n: N,
    k: K,
    gpu: GpuName = None,
    dtype: DTypeName = "bf16",
    sparse: SparseFlag = False,
    top: Annotated[int, typer.Option(min=1, metavar="COUNT", help="How many configs to list, best first.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Pick the kernel for x[M, K] @ w[N, K].T. Nothing is run."""
    problem, card = Problem(m, n, k, dtype, sparse), named_or_present(gpu)
    ranked = selection.rank(problem, card, top=top)
    best = ranked[0]
    dense_us = selection.select(Problem(m, n, k, dtype), card).latency_us
    gain = dense_us / best.latency_us
    if as_json:
        over_dense = {"dense_latency_us": dense_us, "gain_over_dense": gain} if sparse else {}
        runners_up = [choice.to_dict() for choice in ranked[1:]]
        print_json({"gpu": card.name, **best.to_dict(), **over_dense, "runners_up": runners_up})
        return
    print(f"{problem} on {card.name} (evidence: {best.evidence})\n")
    print_table(
        {"predicted us": ",.1f", "bound by": "", "config": ""},
        ((choice.latency_us, choice.bound, choice.config) for choice in ranked),
    )
    if sparse:
        print(f"\n2:4 is predicted to be {gain:.2f} times as fast as dense, which takes {dense_us:,.1f} us.")


def explain(
    m: M,
    n: N,
    k: K,
    gpu: GpuName = None,
    dtype: DTypeName = "bf16",
    sparse: SparseFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Show where the pick's time goes, and why the others lost."""
    explanation = selection.explain(Problem(m, n, k, dtype, sparse), named_or_present(gpu))
    if as_json:
        print_json(explanation.to_dict())
    else:
        print(explanation)


def named_or_present(name: str | None) -> hardware.Gpu:
    if name is not None:
        return hardware.profile(name)
    try:
        return cards.present_gpu(runtime.current_device())
    except (UnavailableError, UnsupportedError) as error:
        raise UnavailableError(f"Name a card with --gpu ({', '.join(hardware.profile_names())}). {error}") from error
