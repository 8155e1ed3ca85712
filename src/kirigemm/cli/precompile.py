"""This is the command `kirigemm precompile`."""

import collections
from typing import Annotated

import typer

from kirigemm import dtypes, jit
from kirigemm.activation import Activation
from kirigemm.cli import inputs
from kirigemm.cli.choices import Family, FastFlag, InvariantFlag, OutDTypeName, SmBudget, SparseFlag
from kirigemm.cli.inputs import BatchExperts, EveryDType, Order, Tp, Unfused
from kirigemm.cli.machine import card
from kirigemm.cli.output import JsonFlag, print_json
from kirigemm.errors import InputError, UnsupportedError, unknown_name
from kirigemm.kernels import families
from kirigemm.kernels.gemm import MAX_GROUPS
from kirigemm.launch import Source
from kirigemm.model import selection
from kirigemm.runtime.progress import progress
from kirigemm.settings import Settings
from kirigemm.workloads import Workload
from kirigemm.workloads._layers import Deployment
from kirigemm.workloads._precision import FORMATS
from kirigemm.workloads._problems import typed
from kirigemm.workloads._reading import CONFIG, read_any

_SCALE = "FORM"


def precompile(
    words: Annotated[
        list[str], typer.Argument(metavar="INPUT", help="A file as for forecast, a shape MxNxK, or a weight NxK.")
    ],
    gpus: Annotated[
        list[str] | None,
        typer.Option("--gpu", metavar="NAME", help="A card or a profile's path; may repeat. By default, the one here."),
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="COUNTS", help="Values of M for every weight, such as 1-512,1024,2048.")
    ] = None,
    tp: Tp = 1,
    unfused: Unfused = False,
    batch_experts: BatchExperts = False,
    order: Order = None,
    dtype: EveryDType = None,
    out_dtype: OutDTypeName = None,
    sparse: SparseFlag = False,
    quant: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="Every weight is quantised, as by quantize.")
    ] = None,
    group_size: Annotated[int | None, typer.Option(help="With --quant, as in quantize.")] = None,
    zero_points: Annotated[bool, typer.Option("--zero-points", help="With --quant, as in quantize.")] = False,
    scale_dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="With --quant, that of the scales.")] = None,
    reordered: Annotated[bool, typer.Option("--reordered", help="With --quant, as by GPTQ's desc_act.")] = False,
    bias: Annotated[bool, typer.Option("--bias", help="Every call has a bias, of the result's type.")] = False,
    c: Annotated[bool, typer.Option("--c", help="Every call adds a matrix c, of the result's type.")] = False,
    activation: Annotated[str | None, typer.Option(metavar="NAME", help="Such as relu, gelu or silu.")] = None,
    groups: Annotated[
        int, typer.Option(help="Each shape is a call of grouped_linear with so many groups.", min=0, max=MAX_GROUPS)
    ] = 0,
    expert_activation: Annotated[str, typer.Option(metavar="NAME", help="That of a config's experts.")] = "silu",
    scale_a: Annotated[
        str | None, typer.Option(metavar=_SCALE, help="x's scale or alpha: number, tensor, vector or blocks.")
    ] = None,
    scale_b: Annotated[str | None, typer.Option(metavar=_SCALE, help="w's scale: number, tensor or vector.")] = None,
    fast_accumulate: FastFlag = False,
    family: Family = None,
    sm_budget: SmBudget = None,
    batch_invariant: InvariantFlag = False,
    every_tile: Annotated[
        bool, typer.Option("--every-tile", help="The Hopper family's whole menu, for cards that may pick otherwise.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compile the kernels for a workload into the cache. It needs no GPU."""
    from kirigemm.lowering import sources
    from kirigemm.quant.weights import encoding_for  # which loads the runtime
    from kirigemm.workloads import _precompile_experts
    from kirigemm.workloads._precompile import CallForm, Needs, needs

    for scale in {scale_a, scale_b} - {None, *sources.SCALES}:
        raise unknown_name("form of scale", scale, sources.SCALES)
    encoding = None
    if quant is not None:
        encoding = encoding_for(quant, dtypes.FP16 if dtype == "fp16" else dtypes.BF16, 0, group_size, zero_points)
        scale_type = dtypes.as_dtype(scale_dtype or encoding.scale, dtypes.SCALES)
        encoding = encoding._replace(scale=scale_type, reordered=reordered)
    elif group_size is not None or zero_points or scale_dtype or reordered:
        raise InputError("--group-size, --zero-points, --scale-dtype and --reordered need --quant.")
    if groups and c:
        raise InputError("--groups compiles for grouped_linear, which takes no c.")
    limits = selection.limits(sm_budget, batch_invariant)
    form = CallForm(
        sparse=sparse,
        out=None if out_dtype is None else dtypes.as_dtype(out_dtype, dtypes.OUTPUTS),
        bias=bias,
        c=c,
        activation=None if activation is None else Activation(activation),
        scale_a=scale_a,
        scale_b=scale_b,
        fast_accumulate=fast_accumulate,
        settings=Settings(limits.sm_budget, limits.batch_invariant, family and families.checked(family)),
        encoding=encoding,
    )
    counts = [] if tokens is None else inputs.token_counts(tokens)
    deployment = Deployment(tp, fused=not unfused, experts="batched" if batch_experts else "apart")
    has_formats = dtype is None or dtype.lower() in FORMATS  # which run as the card can, where a plain type is exact
    read = [
        typed(_read(word, max(counts, default=None), deployment, order), dtype, with_casts=has_formats)
        for word in words
    ]
    gemms = dict.fromkeys(
        gemm if workload.file else gemm._replace(groups=groups) for workload in read for gemm in workload.counts
    )
    one_token = [  # of each config, with its experts as whole layers
        typed(read_any(word, 1, Deployment(tp), order), dtype, with_casts=has_formats)
        for word, workload in zip(words, read, strict=True)
        if workload.format == CONFIG
    ]

    by_arch: dict[str, set[Source]] = {}
    skipped = []
    for gpu in [card(name) for name in gpus] if gpus else [card(None)]:
        found = needs(gemms, gpu, form, counts, every_tile)
        for workload in one_token:
            layers = _precompile_experts.needs(
                workload.counts, gpu, form, Activation(expert_activation), counts, every_tile
            )
            found = Needs(found.sources | layers.sources, found.skipped | layers.skipped)
        if not found.sources:
            reasons = " ".join(list(dict.fromkeys(found.skipped.values()))[:5])
            raise UnsupportedError(f"None of the GEMMs can be compiled for {gpu.name}. {reasons}")
        by_arch.setdefault(gpu.arch, set()).update(found.sources)
        skipped += [{"gpu": gpu.name, **gemm._asdict(), "reason": why} for gemm, why in found.skipped.items()]
    compiled = 0
    for arch, wanted in by_arch.items():
        with progress(f"Compiling for {arch}") as show:
            compiled += jit.compile_all(wanted, arch, show)

    kernels = sum(map(len, by_arch.values()))
    notes = list(dict.fromkeys(note for workload in read if workload.file for note in workload.notes))
    if len(counts) > 1:
        notes.append(f"Every weight is compiled for {len(counts):,} values of M, from {counts[0]:,} to {counts[-1]:,}.")
    if as_json:
        cache = str(jit.cache_dir())
        print_json({"kernels": kernels, "compiled": compiled, "skipped": skipped, "notes": notes, "cache": cache})
        return
    print(f"{kernels} kernels are in {jit.cache_dir()}; {compiled} of them had to be compiled.")
    for (name, reason), count in collections.Counter((each["gpu"], each["reason"]) for each in skipped).most_common():
        print(f"Skipped {count:,} of the GEMMs on {name}. {reason}")
    for note in notes:
        print(note)


def _read(word: str, most_tokens: int | None, deployment: Deployment, order: str | None) -> Workload:
    if inputs.is_file(word, "MxNxK, or NxK with --tokens"):
        return read_any(word, most_tokens, deployment, order)
    if word.lower().count("x") == 1 and most_tokens is None:
        raise InputError(f"{word} is a weight, NxK, so it needs --tokens, such as --tokens 1-2048.")
    inputs.check_no_file_options(deployment.is_set, order)
    return Workload("", "shape", {inputs.shape(word, most_tokens): 1}, {}, ())
