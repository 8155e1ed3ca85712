"""Matrices that are hard on 2:4 code, and slow, plain statements of what the right answers are."""

import itertools
import struct
from fractions import Fraction

import ml_dtypes
import numpy as np

BF16, FP16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
KINDS = ("normal", "ties", "wide", "extremes")

# In the order that wins ties: earlier pairs in earlier rows come first.
TILE_MASKS = [
    [(row, column) for row, pair in enumerate(pairs) for column in pair]
    for pairs in itertools.product(itertools.combinations(range(4), 2), repeat=4)
    if all(sum(column in pair for pair in pairs) == 2 for column in range(4))
]


def bits(array):
    return np.asarray(array).view(np.uint16)


def matrix(kind, shape, dtype, seed=0):
    """Anything but NaN: weights, many ties, every exponent, or the ends of the type's range."""
    rng = np.random.default_rng(seed)
    if kind == "normal":
        return (rng.standard_normal(shape) / 50).astype(dtype)
    if kind == "ties":
        return rng.choice([-2, -1, -0.0, 0, 1, 2], shape).astype(dtype)
    info = ml_dtypes.finfo(dtype)
    if kind == "wide":
        exponents = rng.integers(info.minexp - info.nmant, info.maxexp - 1, shape)
        return np.ldexp(rng.uniform(-2, 2, shape), exponents).astype(dtype)
    ends = [0, float(info.smallest_subnormal), 2 * float(info.smallest_subnormal), 1, float(info.max), np.inf]
    return (rng.choice(ends, shape) * rng.choice([-1, 1], shape)).astype(dtype)


def two_of_four(shape, dtype, seed=0):
    """Every bit pattern, NaN too, at none, one or two places in each group; the zeros have either sign."""
    rng = np.random.default_rng(seed)
    n, k = shape
    order = rng.random((n, -(-k // 4), 4)).argsort(axis=-1)
    kept = (order < rng.choice([0, 1, 2, 2, 2], (*order.shape[:2], 1))).reshape(n, order.shape[1] * 4)[:, :k]
    patterns = rng.integers(0, 1 << 16, shape, np.uint16)
    return np.where(kept, patterns, patterns & 0x8000).view(dtype)


def without_negative_zeros(array):
    return np.where(bits(array) == 0x8000, np.uint16(0), bits(array))


def reference_prune(w, method, scores=None):
    """The bits of the pruned matrix, by trying every choice in exact arithmetic."""
    ranks = np.abs(w.astype(np.float64)) if scores is None else scores.astype(np.float32).astype(np.float64)
    exact = {
        place: Fraction(rank) if np.isfinite(rank) else int(np.sign(rank)) * 2**200
        for place, rank in np.ndenumerate(ranks)
    }
    n, k = w.shape
    kept = []
    for top, left in itertools.product(range(0, n, 1 if method == "strip" else 4), range(0, k, 4)):
        if method == "strip":
            group = [(top, column) for column in range(left, min(left + 4, k))]
            kept += sorted(group, key=lambda place: -exact[place])[:2]
        else:
            masks = ([(top + row, left + column) for row, column in mask] for mask in TILE_MASKS)
            kept += max(masks, key=lambda mask: sum(exact.get(place, 0) for place in mask))
    pruned = np.zeros(w.shape, np.uint16)
    for place in exact.keys() & kept:
        pruned[place] = bits(w)[place]
    return pruned


def reference_decode(data):
    """The bits of the padded matrix, read one group at a time as the format's description says."""
    dense = np.zeros((64 * data.shape[1], 64 * data.shape[0]), np.uint16)
    for across, down in np.ndindex(data.shape[:2]):
        block = data[across, down].tobytes()
        for t, word in enumerate(struct.unpack_from("<128I", block, 4096)):
            for j in range(8):
                row, group = 16 * (t // 32) + t % 32 // 4 + 8 * (j // 4), 4 * (t % 4) + j % 4
                first, second = word >> 4 * j & 3, word >> 4 * j + 2 & 3
                assert first < second
                chunk = (group // 4) ^ (row >> 1 & 3)
                values = struct.unpack_from("<2H", block, 64 * row + 16 * chunk + 4 * (group % 4))
                dense[64 * down + row, [64 * across + 4 * group + i for i in (first, second)]] = values
    return dense
