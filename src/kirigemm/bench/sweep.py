"""Times every config that the model ranks, on many shapes: `python -m kirigemm.bench.sweep --help`."""

import datetime
import itertools
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.progress import track

from kirigemm import cards, jit, runtime, selection, sparse
from kirigemm.bench import suite, timing
from kirigemm.bench.score import read_or_exit
from kirigemm.bind import bind
from kirigemm.dtypes import BF16
from kirigemm.kernels import hopper
from kirigemm.kernels.hopper.source import kernel_hash, source
from kirigemm.kernels.hopper.tile import menu
from kirigemm.model import timings
from kirigemm.problem import Problem

_FINALISTS = 8


def time_configs(problem: Problem, device: int) -> dict[hopper.Config, float]:
    """Screens the ranked configs with short timings, then times the fastest few and the model's pick with care."""
    gpu = cards.present_gpu(device)
    x = torch.randn(problem.m, problem.k, device=device, dtype=torch.bfloat16)
    w = torch.randn(problem.n, problem.k, device=device, dtype=torch.bfloat16)
    out = x.new_empty(problem.m, problem.n)
    weights = timing.rotation(sparse.compress(sparse.prune(w)).data if problem.sparse else w)
    x_address, out_address, w_addresses = x.data_ptr(), out.data_ptr(), [copy.data_ptr() for copy in weights]
    stream = timing.stream().cuda_stream

    def contender(config: hopper.Config) -> Callable[[int], None]:
        launch = hopper.launch(
            problem, config, gpu, x_stride=problem.k, w_stride=problem.k, out_strides=(problem.n, 1), out_aligned=True
        )
        launcher = bind(launch, device)
        return lambda copy: launcher(stream, x_address, w_addresses[copy], out_address)

    choices = selection.rank(problem, gpu, top=None)
    pick, expected_us = choices[0].config, choices[0].latency_us
    random.Random(0).shuffle(choices)  # so that a drifting clock does not follow the model's order
    contenders = {choice.config: contender(choice.config) for choice in choices}
    screened = timing.compare(contenders, len(weights), expected_us, turns=2, turn_us=min(16 * expected_us, 200))

    fastest = sorted(screened, key=screened.__getitem__)[:_FINALISTS]
    finalists = {config: call for config, call in contenders.items() if config in fastest or config == pick}
    final = timing.compare(finalists, len(weights), expected_us, turns=6, turn_us=500)
    # The two passes ran at different clocks, and a short graph's start weighs more on each call.
    scale = statistics.median(final[config] / screened[config] for config in final)
    return {config: final.get(config, us * scale) for config, us in screened.items()}


def main(
    path: Annotated[Path, typer.Argument(help="The file to write, such as timings/h200-fit.csv.gz.", dir_okay=False)],
    shapes: Annotated[
        int, typer.Option(help="Random shapes to time, each dense and sparse.", min=0, max=100_000)
    ] = 200,
    seed: Annotated[int, typer.Option(help="Of the random shapes.")] = 0,
    with_suite: Annotated[bool, typer.Option("--with-suite", help="Time the benchmark's shapes first.")] = False,
    unlike: Annotated[Path | None, typer.Option(help="Leave out every (n, k) of this earlier sweep.")] = None,
    seconds: Annotated[float, typer.Option(help="Stop after this long, and keep what is done.", min=0)] = 3600,
) -> None:
    """Time every config on this machine's GPU, for the fit or to score the model."""
    deadline = time.monotonic() + seconds
    if not path.parent.is_dir():
        raise typer.BadParameter(f"There is no folder {path.parent}.")
    seen = {(problem.n, problem.k) for problem in read_or_exit(unlike).times_us} if unlike else set()
    fresh = (shape for shape in suite.random_shapes(seed) if shape[1:] not in seen)
    sizes = [*(suite.SUITE + suite.OTHER_SHAPES if with_suite else ()), *itertools.islice(fresh, shapes)]
    device = runtime.current_device()
    gpu = cards.present_gpu(device)
    tiles = [*menu(False).values(), *menu(True).values()]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda tile: jit.cubin(source(tile, BF16), runtime.device_info(device).arch), tiles))
    kernels = {str(tile): kernel_hash(tile) for tile in tiles}
    result = timings.Timings(gpu.title, gpu.name, gpu.cluster_capacity, str(datetime.date.today()), kernels, {})
    try:
        for m, n, k in track(sizes, description="Timing"):
            if time.monotonic() > deadline:
                break
            for problem in (Problem(m, n, k), Problem(m, n, k, sparse=True)):
                result.times_us[problem] = time_configs(problem, device)
    finally:
        if result.times_us:
            timings.write(result, path)
        print(f"{sum(map(len, result.times_us.values())):,} timings of {len(result.times_us)} problems.")


if __name__ == "__main__":
    typer.run(main)
