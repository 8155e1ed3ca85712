"""Seeded problems and Triton configs, for the tests of selection."""

import itertools
import random

import kirigemm as kg
from kirigemm import dtypes
from kirigemm.problem import LAYOUTS, MAX_SIZE

_SETTINGS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages", "GROUP_M", "SPLIT_K")
EXTREME_SHAPES = list(itertools.product((0, 1, MAX_SIZE), repeat=4))


def shapes(count, seed=0):
    """Rows of m, n, k and batch, from 1 to the limit. Most are modest, and half are in multiples of 16."""
    generator = random.Random(seed)
    for index in range(count):
        sizes = [min(round(2 ** generator.uniform(0, generator.choice((9, 14, 16, 16, 31)))), MAX_SIZE) for _ in "mnk"]
        yield (*(size + -size % 16 * (index % 2) for size in sizes), generator.choice((1, 1, 1, 3, 64)))


def kinds(gpu, count, seed=0):
    """Keywords of `Problem` that the card multiplies: the default, and then any."""
    generator = random.Random(f"{gpu.name} {seed}")
    usable = [(dtype, sparse) for dtype in dtypes.ALL for sparse in (False, True) if gpu.flops_per_cycle(dtype, sparse)]
    yield {}
    for dtype, sparse in generator.sample(usable, count - 1):
        block = generator.choice((0, 32, 128)) if dtype.bits <= 8 else 0
        yield {"dtype": dtype.name, "sparse": sparse, "layout": generator.choice(LAYOUTS), "scale_block": block}


def problem(shape, **fields):
    return kg.Problem(*shape[:3], batch=shape[3], **fields)


def triton_configs(count, seed=0):
    """Some cannot launch on any card."""
    generator = random.Random(seed)
    sides = (16, 32, 64, 128, 256)
    values = (sides, sides, sides, (1, 2, 4, 8, 16), (1, 2, 3, 5), (1, 4, 8), (1, 1, 1, 4))
    return [dict(zip(_SETTINGS, map(generator.choice, values), strict=True)) for _ in range(count)]
