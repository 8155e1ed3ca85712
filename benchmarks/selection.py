"""The time to select a kernel, as a share of nvMatmulHeuristics' quickest query. Needs no GPU.

    pip install nvidia-matmul-heuristics
    python benchmarks/selection.py

The peer is asked for one result with no flags, for each of its targets, and the quickest target counts. All get
ready-made problems, and take turns on batches of the same random shapes, none of which they have seen before.
"""

import argparse
import math
import random
import statistics
import sys
import time
from importlib.metadata import version

import kirigemm as kg

try:
    import nvMatmulHeuristics as nvmmh
except ImportError:
    sys.exit("This benchmark needs its peer: pip install nvidia-matmul-heuristics")

GPU = "h100-sxm"
TARGETS = ("GENERIC", "CUTLASS", "CUTLASS3", "TRITON")
BATCH = 50
REPEATS = 100  # a repeated selection is too quick for the clock, so many are timed together


def new_shapes(count):
    """M of 1 to 16,384 and N and K of 128 to 32,768, even on a log scale, all different."""
    generator, shapes = random.Random(0), {}

    def size(low, high, multiple):
        return round(math.exp(generator.uniform(math.log(low), math.log(high))) / multiple) * multiple

    while len(shapes) < count:
        shapes[size(1, 16384, 1), size(128, 32768, 8), size(128, 32768, 8)] = None
    return list(shapes)


def time_us(function, *arguments, calls=1):
    start = time.perf_counter_ns()
    for _ in range(calls):
        function(*arguments)
    return (time.perf_counter_ns() - start) / calls / 1000


def peer(target):
    """A function from a shape to the time of the peer's query for it."""
    library = nvmmh.NvMatmulHeuristicsInterfaceEx(
        nvmmh.NvMatmulHeuristicsTarget[target], gpu=nvmmh.NvMatmulHeuristicsNvidiaGpu.H100_SXM
    )

    def query(shape):
        return library.makeNvMatmulHeuristicsProblem(*shape, nvmmh.NvMatmulHeuristicsMatmulLayout.NT_ROW_MAJOR)

    if not library.get(query((64, 64, 64)), 1, "HSH"):
        sys.exit(f"nvMatmulHeuristics gave no kernel for {target}, so its time would mean nothing.")
    return lambda shape: time_us(library.get, query(shape), 1, "HSH")


def ours(*, sparse=False, calls=1):
    kg.select(kg.Problem(64, 64, 64, "fp16", sparse), GPU)  # loads the profile and the menu
    return lambda shape: time_us(kg.select, kg.Problem(*shape, "fp16", sparse), GPU, calls=calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", type=int, default=2000, help="how many shapes to time")
    count = parser.parse_args().shapes
    if not 1 <= count <= 100_000:
        parser.error("--shapes must be between 1 and 100,000")

    peers = {f"nvMatmulHeuristics, {target}": peer(target) for target in TARGETS}
    contenders = {
        **peers,
        "kirigemm, a new shape": ours(),
        "kirigemm, a repeated shape": ours(calls=REPEATS),
        "kirigemm, a new 2:4 shape": ours(sparse=True),
    }
    shapes, times_us = new_shapes(count), {name: [] for name in contenders}
    for start in range(0, count, BATCH):
        for name, contender in contenders.items():
            times_us[name] += map(contender, shapes[start : start + BATCH])
    medians_us = {name: statistics.median(times) for name, times in times_us.items()}
    quickest_us = min(medians_us[name] for name in peers)

    print(f"Median of {count} shapes on {GPU}, against nvMatmulHeuristics {version('nvidia-matmul-heuristics')}")
    for name, median_us in medians_us.items():
        print(f"{name:30}{median_us:9.2f} us {median_us / quickest_us:8.1%}")


if __name__ == "__main__":
    main()
