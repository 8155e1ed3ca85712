"""The Triton sweep's cases are kinds of product, each with configs and with shapes to fit to and to hold out."""

import dataclasses
import itertools
import math
import random
from collections.abc import Container, Iterator
from typing import NamedTuple

from kirigemm import dtypes
from kirigemm.arithmetic import round_up
from kirigemm.calibration import suite
from kirigemm.kernels.triton import Config
from kirigemm.kernels.triton.resources import DIVISOR
from kirigemm.problem import Problem

# Block m, n and k, warps and stages, such as autotuners' lists are made of.
_LISTED = (
    *("16 32 32 2 3", "16 64 64 2 4", "16 64 128 4 4", "16 128 64 4 3", "32 32 16 2 1", "32 32 16 2 4"),
    *("32 32 128 4 2", "32 64 32 2 5", "32 64 32 8 5", "32 128 64 4 3", "64 32 32 2 5", "64 32 128 4 5"),
    *("64 64 16 4 2", "64 64 32 4 2", "64 64 32 2 3", "64 64 64 8 3", "64 64 64 4 4", "64 64 128 4 5"),
    *("64 128 32 4 4", "64 128 32 8 4", "64 128 64 4 3", "64 128 128 4 4", "64 256 32 4 4", "128 32 32 4 4"),
    *("128 64 16 4 3", "128 64 32 4 3", "128 64 32 8 4", "128 64 64 4 4", "128 128 16 8 3", "128 128 32 8 2"),
    *("128 128 32 4 4", "128 128 64 4 3", "128 128 64 8 4", "128 128 128 4 4", "128 256 32 8 3", "128 256 64 8 3"),
    *("128 256 128 8 3", "256 64 32 4 4", "256 128 32 8 3", "256 128 64 8 3"),
)
_SIDES = (16, 32, 32, 64, 64, 64, 128, 128, 128, 256)
_SMEM_BYTES = 227 * 1024
_MOST_FLOPS = {"fp32": 1.5e10, "tf32": 8e10}  # which keeps the slowest config to some milliseconds
_MOST_NARROW_FLOPS = 2.5e11
_MOST_ELEMENTS = 2**27


class Case(NamedTuple):
    """Names a kind of product, and which of its sizes are not multiples of 16."""

    dtype: str
    layout: str
    ragged: str = ""

    def __str__(self) -> str:
        return f"{self.dtype} {self.layout}" + f", ragged {self.ragged}" * bool(self.ragged)

    @classmethod
    def of(cls, problem: Problem) -> "Case":
        sizes = "nk" if problem.kind.x_is_k_major else "mnk"
        return cls(problem.dtype, problem.layout, "".join(name for name in sizes if getattr(problem, name) % DIVISOR))


CASES = (
    *(Case("tf32", layout) for layout in ("tn", "nn", "nt")),
    *(Case("bf16", layout) for layout in ("tn", "nn", "tt", "nt")),
    *(Case("fp32", "nn"), Case("fp32", "nt"), Case("e4m3", "nt"), Case("int8", "nt"), Case("fp16", "nn")),
    *(Case("fp16", "nn", "n"), Case("bf16", "nt", "k"), Case("fp16", "nn", "k"), Case("bf16", "nn", "nk")),
    *(Case("bf16", "tn", "m"), Case("int8", "nn"), Case("fp32", "tn"), Case("tf32", "tt")),
)


def configs(case: Case, seed: int) -> tuple[list[Config], list[Config]]:
    """Gives 51 configs to fit to, and 26 to hold out: 13 of the first, and 13 others that the seed draws."""
    generator = random.Random(str(case))
    fitted = _mixed(case, generator, [])[:51]
    generator.shuffle(fitted)
    return fitted, fitted[25:38] + _mixed(case, random.Random(f"{case} {seed}"), fitted)[:13]


def problems(case: Case, seed: int | None, unlike: Container[tuple[int, int]] = ()) -> Iterator[Problem]:
    """Gives endless shapes, of which every third is large: those to fit to or, with a seed, some to hold out.

    No (n, k) is in both, and none is in `unlike`.
    """
    held_out = seed is not None
    generator = random.Random(f"{case} {seed if held_out else False}")
    most_flops = _MOST_FLOPS.get(case.dtype, _MOST_NARROW_FLOPS)

    def size(name: str, drawn: int) -> int:
        if name in case.ragged:
            return round_up(drawn, DIVISOR) + generator.choice((1, 3, 4, 8, 8, 10))
        return drawn if name == "m" and case.layout[0] == "n" else round_up(drawn, DIVISOR)

    drawn = (tuple(map(size, "mnk", shape)) for shape in suite.random_shapes(generator.getrandbits(32)))
    for count in itertools.count():
        least_flops = most_flops / 25 if count % 3 == 0 else 0
        m, n, k = next(
            (m, n, k)
            for m, n, k in drawn
            if least_flops <= 2 * m * n * k <= most_flops
            and max(m * k, n * k, m * n) <= _MOST_ELEMENTS
            and (random.Random(n << 32 | k).random() < 0.5) == held_out
            and (n, k) not in unlike
        )
        m = m if count % 2 or "m" in case.ragged else 1 << m.bit_length() - 1
        yield Problem(m, n, k, case.dtype, layout=case.layout, fast_accumulate=True)


def _mixed(case: Case, generator: random.Random, taken: list[Config]) -> list[Config]:
    """Takes listed and drawn configs in turn. One that differs from a taken one only in `group_m` is left out."""
    seen = {dataclasses.replace(config, group_m=8) for config in taken}
    listed = [Config(*map(int, words.split())) for words in generator.sample(_LISTED, len(_LISTED))]
    pairs = itertools.zip_longest(
        (config for config in listed if config not in seen),
        (
            config
            for config in itertools.islice(_drawn(generator), 500)
            if dataclasses.replace(config, group_m=8) not in seen
        ),
    )
    return list(dict.fromkeys(config for pair in pairs for config in pair if config and _is_light(config, case)))


def _drawn(generator: random.Random) -> Iterator[Config]:
    while True:
        tile = (generator.choice(_SIDES), generator.choice(_SIDES), generator.choice((16, 32, 32, 64, 64, 128, 256)))
        warps, stages = generator.choice((1, 2, 2, 4, 4, 4, 4, 8, 8, 8)), generator.choice((1, 2, 2, 3, 3, 4, 4, 5, 6))
        yield Config(*tile, warps, stages, generator.choice((1, 4, 8, 8, 8, 8, 16)))


def _is_light(config: Config, case: Case) -> bool:
    """Says whether a config fits Hopper's shared memory, and compiles in a few seconds."""
    tile, threads = (config.block_m, config.block_n, config.block_k), 32 * config.num_warps
    elements, size_bytes = (config.block_m + config.block_n) * config.block_k, dtypes.as_dtype(case.dtype).size_bytes
    return (
        config.block_k * size_bytes >= 32
        and elements * size_bytes * config.num_stages <= _SMEM_BYTES
        and config.block_m * config.block_n <= 128 * threads
        and elements * (4 if case.ragged else size_bytes) <= 512 * threads
        and (case.dtype != "fp32" or math.prod(tile) <= 4096 * threads)
    )
