"""Times a tutorial-style Triton product in many configs: `python -m kirigemm.calibration.triton_sweep --help`."""

import contextlib
import datetime
import functools
import gc
import io
import itertools
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import triton
import typer

from kirigemm.calibration import operands, screening, timing, triton_cases, triton_matmul, triton_timings
from kirigemm.calibration.triton_matmul import Usage, Variant
from kirigemm.calibration.triton_timings import Timed, TritonTimings
from kirigemm.errors import CompileError
from kirigemm.hardware import present
from kirigemm.kernels.triton import Config
from kirigemm.problem import Problem

_FIRST_SHAPES = 20  # of each case, which are timed while the next cases compile
_MOST_SHAPES = 120
_HELD_OUT_SHAPES = 18  # of each case, when there are none to fit to


class _Turn(NamedTuple):
    part: str
    problem: Problem
    variant: Variant
    configs: list[Config]


def _turns(seed: int, fitted: Container[tuple[int, int]], held_out_only: bool, mma_sync: bool) -> list[_Turn]:
    """Puts the work in an order in which a deadline past each case's first shapes leaves every case in each file."""
    parts = (
        ["test"] * _HELD_OUT_SHAPES if held_out_only else ["fit", "test", "fit", "test", "fit"] * (_MOST_SHAPES // 5)
    )
    by_case = []
    for case in triton_cases.CASES:
        configs = dict(zip(("fit", "test"), triton_cases.configs(case, seed), strict=True))
        shapes = {"fit": triton_cases.problems(case, None), "test": triton_cases.problems(case, seed, fitted)}
        drawn = ((part, next(shapes[part])) for part in parts)
        by_case.append([_Turn(part, problem, Variant.of(problem, mma_sync), configs[part]) for part, problem in drawn])
    later = zip(*(turns[_FIRST_SHAPES:] for turns in by_case), strict=True)
    return [*itertools.chain(*(turns[:_FIRST_SHAPES] for turns in by_case), *later)]


def _fitted_weights(folder: Path) -> set[tuple[int, int]]:
    paths = (path for path in folder.glob("*-triton-*.csv.gz") if not path.name.endswith("-test.csv.gz"))
    return {(problem.n, problem.k) for path in paths for problem in triton_timings.read(path).timed}


def _usage(variant: Variant, config: Config, arch: str) -> Usage | None:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # where Triton prints the whole of a kernel that fails
            return triton_matmul.usage(triton_matmul.compiled(variant, config, arch))
    except CompileError:
        return None


@contextlib.contextmanager
def compiling(
    kernels: Iterable[tuple[Variant, Config]], arch: str
) -> Iterator[Callable[[Variant, Config], Usage | None]]:
    """Fills Triton's cache in the background, and gives a function that waits for one kernel.

    That gives None if the kernel does not compile. This forks, so start it before using the GPU.
    """
    kernels = list(dict.fromkeys(kernels))
    _usage(*kernels[0], arch)  # Triton hashes its own files at first, which the workers then inherit
    workers = max(len(os.sched_getaffinity(0)) - 2, 1)
    with multiprocessing.get_context("fork").Pool(workers, os.nice, (10,)) as pool:
        results = {kernel: pool.apply_async(_usage, (*kernel, arch)) for kernel in kernels}
        yield lambda variant, config: results[variant, config].get()


_compiled = functools.cache(triton_matmul.compiled)


def time_configs(problem: Problem, variant: Variant, configs: list[Config], arch: str) -> dict[Config, float]:
    """Leaves out the configs that cannot launch."""
    buffers, stream = operands.Buffers(problem), timing.stream().cuda_stream
    # A compiled kernel still takes a value for each constant, and ignores it.
    rest = (*triton_matmul.integers(problem), *[None] * 5)

    def contender(kernel: Any, programs: int) -> Callable[[int], None]:
        launch = kernel[programs, 1, 1]
        return lambda copy: launch(*buffers.addresses[copy], *rest, stream=stream)

    contenders = {}
    for config in random.Random(problem.flops).sample(configs, len(configs)):
        kernel = _compiled(variant, config, arch)
        try:
            if kernel.module is None:
                contender(kernel, 1)(0)  # the first launch of a kernel that spills grows the driver's local memory
        except triton.OutOfResources:
            continue
        programs = triton.cdiv(problem.m, config.block_m) * triton.cdiv(problem.n, config.block_n)
        contenders[config] = contender(kernel, programs)
    return screening.screened(contenders, len(buffers.addresses), finalists=6, turns=4)


def main(
    folder: Annotated[Path, typer.Argument(help="Where to write, such as timings.", exists=True, file_okay=False)],
    arch: Annotated[str, typer.Option(help="Of the card present.")] = "sm_90",
    seed: Annotated[int, typer.Option(help="Draws the held-out shapes, and half of the held-out configs.")] = 0,
    held_out_only: Annotated[bool, typer.Option("--held-out-only", help="Time and write only the test file.")] = False,
    seconds: Annotated[float, typer.Option(help="Stop after this long, and keep what is done.", min=0)] = 3600,
    mma_sync: Annotated[bool, typer.Option("--mma-sync", help="Compile without wgmma, as for earlier cards.")] = False,
) -> None:
    """Write PROFILE-triton-kinds-fit.csv.gz, and PROFILE-triton-kinds-test.csv.gz, which is held out.

    No (n, k) of the test file is in any of the folder's Triton files to fit to.
    """
    deadline, turns = time.monotonic() + seconds, _turns(seed, _fitted_weights(folder), held_out_only, mma_sync)
    with compiling(((turn.variant, config) for turn in turns for config in turn.configs), arch) as usage:
        gpu = present.present_gpu(torch.cuda.current_device())
        stamp = (gpu.title, gpu.name, triton.__version__, str(datetime.date.today()))
        results = {turn.part: TritonTimings(*stamp, {}) for turn in turns}
        gc.disable()  # a collection between two plain launches would count as a kernel's time
        try:
            for part, problem, variant, configs in itertools.takewhile(lambda _: time.monotonic() < deadline, turns):
                usages = {config: used for config in configs if (used := usage(variant, config))}
                times_us = time_configs(problem, variant, list(usages), arch)
                results[part].timed[problem] = {config: Timed(us, *usages[config]) for config, us in times_us.items()}
                gc.collect(0)
        finally:
            for part, result in results.items():
                name = f"{gpu.name}-triton-{'mma-sync' if mma_sync else 'kinds'}-{part}.csv.gz"
                triton_timings.write(result, folder / name)
                print(f"{name}: {sum(map(len, result.timed.values())):,} timings of {len(result.timed)} problems.")


if __name__ == "__main__":
    typer.run(main)
