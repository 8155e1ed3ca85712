"""Fills the kernel cache for a workload, so that its first calls compile nothing."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kirigemm import hardware, jit, selection
from kirigemm.dtypes import as_dtype
from kirigemm.errors import UnavailableError
from kirigemm.kernels import staging
from kirigemm.kernels.hopper.config import tile_of
from kirigemm.kernels.hopper.source import source
from kirigemm.launch import Source
from kirigemm.problem import Problem
from kirigemm.workloads._pricing import typed, why_not_priced
from kirigemm.workloads._workload import Gemm, Workload

_ARCH = "sm_90"
_MAX_THREADS = 8


class Precompiled(NamedTuple):
    kernels: int
    compiled: int  # the others were in the cache already
    skipped: dict[Gemm, str]
    notes: tuple[str, ...]


def precompile(workload: Workload, cards: Sequence[hardware.Gpu], dtype: str | None, sparse: bool) -> Precompiled:
    workload = typed(workload, dtype)
    skipped = {gemm: reason for gemm in workload.counts if (reason := why_not_priced(gemm))}
    sources = {
        source(tile_of(selection.select(problem, card).config, sparse), as_dtype(problem.dtype))
        for problem in (Problem(g.m, g.n, g.k, g.dtype, sparse) for g in workload.counts if g not in skipped)
        for card in cards
    }
    if sources:
        sources.add(staging.source(2))  # whether an operand needs the copy depends on its address, which no file gives
    missing = [each for each in sources if not jit.is_cached(each, _ARCH)]

    def build(each: Source) -> None:
        jit.cubin(each, _ARCH)
        if not jit.is_cached(each, _ARCH):
            raise UnavailableError(f"Cannot write to {jit.cache_dir()}. Set KIRIGEMM_CACHE_DIR to another folder.")

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
        list(pool.map(build, missing))
    return Precompiled(len(sources), len(missing), skipped, workload.notes)
