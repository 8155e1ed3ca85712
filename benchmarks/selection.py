"""The time to select a kernel, as a share of nvMatmulHeuristics' quickest query. Needs no GPU.

    pip install nvidia-matmul-heuristics
    python benchmarks/selection.py

The peer's quickest query is the CUTLASS 3 target with no flags and one result. Both sides get ready-made problems,
and take turns on the same random shapes, none of which either has seen before.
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
REPEATS = 200  # a repeated selection is too quick for the clock, so many are timed together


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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", type=int, default=500, help="how many shapes to time")
    count = parser.parse_args().shapes
    if not 1 <= count <= 100_000:
        parser.error("--shapes must be between 1 and 100,000")

    peer = nvmmh.NvMatmulHeuristicsInterfaceEx(
        nvmmh.NvMatmulHeuristicsTarget.CUTLASS3, gpu=nvmmh.NvMatmulHeuristicsNvidiaGpu.H100_SXM
    )
    layout = nvmmh.NvMatmulHeuristicsMatmulLayout.NT_ROW_MAJOR

    def turn(shape):
        query = peer.makeNvMatmulHeuristicsProblem(*shape, layout)
        dense, sparse = kg.Problem(*shape, "fp16"), kg.Problem(*shape, "fp16", sparse=True)
        return {
            "nvMatmulHeuristics": time_us(peer.get, query, 1, "HSH"),
            "kirigemm, a new shape": time_us(kg.select, dense, GPU),
            "kirigemm, a new 2:4 shape": time_us(kg.select, sparse, GPU),
            "kirigemm, a repeated shape": time_us(kg.select, dense, GPU, calls=REPEATS),
        }

    first, *shapes = new_shapes(count + 1)
    turn(first)  # each side loads its tables once
    if not peer.get(peer.makeNvMatmulHeuristicsProblem(*first, layout), 1, "HSH"):
        sys.exit("nvMatmulHeuristics gave no kernel, so its time would mean nothing.")
    turns = [turn(shape) for shape in shapes]
    medians_us = {name: statistics.median(times[name] for times in turns) for name in turns[0]}

    print(f"Median of {count} shapes on {GPU}, against nvMatmulHeuristics {version('nvidia-matmul-heuristics')}")
    for name, median_us in medians_us.items():
        print(f"{name:28}{median_us:9.2f} us {median_us / medians_us['nvMatmulHeuristics']:8.1%}")


if __name__ == "__main__":
    main()
