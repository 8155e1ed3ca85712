"""The time to select a kernel, as a share of nvMatmulHeuristics' quickest query. Needs no GPU.

    pip install nvidia-matmul-heuristics
    python benchmarks/selection.py

The peer is asked for one result with no flags, for each of its targets, and the quickest target counts. All get
ready-made problems, and take turns on batches of the same random shapes, none of which they have seen before.

`select_many` then gets 100 Triton configs and ever more shapes. It and the peer are timed in CPU time, in turns.
"""

import argparse
import itertools
import math
import random
import statistics
import sys
import time
import tracemalloc
from importlib.metadata import version

import numpy as np

import kirigemm as kg

try:
    import nvMatmulHeuristics as nvmmh
except ImportError:
    sys.exit("This benchmark needs its peer: pip install nvidia-matmul-heuristics")

GPU = "h100-sxm"
TARGETS = ("GENERIC", "CUTLASS", "CUTLASS3", "TRITON")
BATCH = 50
MANY = (1000, 10_000, 100_000, 1_000_000)
REPEATS = 100  # a repeated selection is too quick for the clock, so many are timed together


def new_shapes(count):
    """M of 1 to 16,384 and N and K of 128 to 32,768, even on a log scale, all different."""
    generator, shapes = random.Random(0), {}

    def size(low, high, multiple):
        return round(math.exp(generator.uniform(math.log(low), math.log(high))) / multiple) * multiple

    while len(shapes) < count:
        shapes[size(1, 16384, 1), size(128, 32768, 8), size(128, 32768, 8)] = None
    return list(shapes)


def time_us(function, *arguments, calls=1, clock=time.perf_counter_ns):
    start = clock()
    for _ in range(calls):
        function(*arguments)
    return (clock() - start) / calls / 1000


def peer(target):
    """A function from a shape to the time of the peer's query for it."""
    library = nvmmh.NvMatmulHeuristicsInterfaceEx(
        nvmmh.NvMatmulHeuristicsTarget[target], gpu=nvmmh.NvMatmulHeuristicsNvidiaGpu.H100_SXM
    )

    def query(shape):
        return library.makeNvMatmulHeuristicsProblem(*shape, nvmmh.NvMatmulHeuristicsMatmulLayout.NT_ROW_MAJOR)

    if not library.get(query((64, 64, 64)), 1, "HSH"):
        sys.exit(f"nvMatmulHeuristics gave no kernel for {target}, so its time would mean nothing.")
    return lambda shape, **how: time_us(library.get, query(shape), 1, "HSH", **how)


def ours(*, sparse=False, calls=1):
    kg.select(kg.Problem(64, 64, 64, "fp16", sparse), GPU)  # loads the profile and the menu
    return lambda shape: time_us(kg.select, kg.Problem(*shape, "fp16", sparse), GPU, calls=calls)


def triton_configs():
    """100, all of which launch on both cards that are asked."""
    tiles = itertools.product((16, 32, 64, 128, 256), (16, 32, 64, 128, 256), (32, 64), (4, 8))
    return [
        dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps"), tile, strict=True), num_stages=2) for tile in tiles
    ]


def many(query, shapes, most):
    """`query` is the peer's quickest."""
    print(f"\nselect_many, 100 configs{'shapes':>12}{'us each':>10}{'of a query':>12}{'bytes each':>12}")
    configs = triton_configs()
    for gpu, count in itertools.product((GPU, "mi300x"), (count for count in MANY if count <= most)):
        sizes = np.exp(np.random.default_rng(count).uniform(0, math.log(32768), (count, 3))).astype(int)
        sizes[::2] += -sizes[::2] % 16  # the others are mostly misaligned, in every way
        kg.select_many(sizes[:1000], gpu, configs)  # describes the configs, once
        turns = []
        for _ in range(3):
            query_us = statistics.median(query(shape, clock=time.process_time_ns) for shape in shapes[:500])
            each_us = time_us(kg.select_many, sizes, gpu, configs, clock=time.process_time_ns) / count
            turns.append((query_us / each_us, each_us))
        speed, each_us = sorted(turns)[1]
        tracemalloc.start()
        kg.select_many(sizes, gpu, configs)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{gpu:24}{count:12,}{each_us:10.2f}{f'1/{speed:.1f}':>12}{peak_bytes / count:12,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", type=int, default=2000, help="how many shapes to time")
    parser.add_argument("--many", type=int, default=MANY[-1], help="the most shapes to give select_many")
    arguments = parser.parse_args()
    count = arguments.shapes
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
    quickest = min(peers, key=medians_us.get)

    print(f"Median of {count} shapes on {GPU}, against nvMatmulHeuristics {version('nvidia-matmul-heuristics')}")
    for name, median_us in medians_us.items():
        print(f"{name:30}{median_us:9.2f} us {median_us / medians_us[quickest]:8.1%}")
    many(peers[quickest], shapes, arguments.many)


if __name__ == "__main__":
    main()
