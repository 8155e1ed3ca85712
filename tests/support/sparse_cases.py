"""Matrices that are hard on 2:4 code, and slow, plain statements of what the right answers are."""

import itertools
import struct
from fractions import Fraction

import ml_dtypes
import numpy as np

BF16, FP16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
INT8, FP32 = np.dtype(np.int8), np.dtype(np.float32)
TYPES = (BF16, FP16, E4M3, E5M2, INT8, FP32)
KINDS = ("normal", "ties", "wide", "extremes")

# In the order that wins ties: earlier pairs in earlier rows come first.
TILE_MASKS = [
    [(row, column) for row, pair in enumerate(pairs) for column in pair]
    for pairs in itertools.product(itertools.combinations(range(4), 2), repeat=4)
    if all(sum(column in pair for pair in pairs) == 2 for column in range(4))
]
DIAGONALS = [[(0, 0), (1, 1)], [(0, 1), (1, 0)]]


def bits(array):
    return np.asarray(array).view(f"u{np.asarray(array).itemsize}")


def group_size(dtype):
    return 2 if dtype == FP32 else 4


def sign_bit(dtype):
    """The bits that a zero may have set."""
    return 0 if dtype == INT8 else 1 << 8 * dtype.itemsize - 1


def matrix(kind, shape, dtype, seed=0):
    """Anything but NaN: weights, many ties, every exponent, or the ends of the type's range."""
    rng = np.random.default_rng(seed)
    if dtype == INT8 and kind != "ties":
        return rng.choice([-128, -127, -1, 0, 1, 127] if kind == "extremes" else range(-128, 128), shape).astype(dtype)
    if kind == "normal":
        return (rng.standard_normal(shape) / 50).astype(dtype)
    if kind == "ties":
        return rng.choice([-2, -1, -0.0, 0, 1, 2], shape).astype(dtype)
    info = ml_dtypes.finfo(dtype)
    if kind == "wide":
        exponents = rng.integers(info.minexp - info.nmant, info.maxexp - 1, shape)
        return np.ldexp(rng.uniform(-2, 2, shape), exponents).astype(dtype)
    ends = [0, float(info.smallest_subnormal), 2 * float(info.smallest_subnormal), 1, float(info.max)]
    ends += [np.inf] * (dtype != E4M3)
    return (rng.choice(ends, shape) * rng.choice([-1, 1], shape)).astype(dtype)


def two_of_four(shape, dtype, seed=0):
    """Every bit pattern, NaN too, at up to half of the places in each group; the zeros have either sign."""
    rng = np.random.default_rng(seed)
    n, k = shape
    size = group_size(dtype)
    order = rng.random((n, -(-k // size), size)).argsort(axis=-1)
    counts = np.minimum(rng.choice([0, 1, 2, 2, 2], (*order.shape[:2], 1)), size // 2)
    kept = (order < counts).reshape(n, order.shape[1] * size)[:, :k]
    patterns = rng.integers(0, 1 << 8 * dtype.itemsize, shape, f"u{dtype.itemsize}")
    if dtype == FP32:  # a half that would be a 16-bit zero must not be taken for one
        patterns &= rng.choice(np.array([0xFFFFFFFF, 0xFFFF8000, 0x8000FFFF, 0x80008000], "u4"), shape)
    return np.where(kept, patterns, patterns & sign_bit(dtype)).view(dtype)


def without_negative_zeros(array):
    return bits(array) * (bits(array) != sign_bit(array.dtype))


def reference_prune(w, method, scores=None):
    """The bits of the pruned matrix, by trying every choice in exact arithmetic."""
    ranks = np.abs(w.astype(np.float64)) if scores is None else scores.astype(np.float32).astype(np.float64)
    exact = {
        place: Fraction(rank) if np.isfinite(rank) else int(np.sign(rank)) * 2**200
        for place, rank in np.ndenumerate(ranks)
    }
    (n, k), size = w.shape, group_size(w.dtype)
    kept = []
    for top, left in itertools.product(range(0, n, 1 if method == "strip" else size), range(0, k, size)):
        if method == "strip":
            group = [(top, column) for column in range(left, min(left + size, k))]
            kept += sorted(group, key=lambda place: -exact[place])[: size // 2]
        else:
            choices = TILE_MASKS if size == 4 else DIAGONALS
            masks = ([(top + row, left + column) for row, column in mask] for mask in choices)
            kept += max(masks, key=lambda mask: sum(exact.get(place, 0) for place in mask))
    pruned = np.zeros_like(bits(w))
    for place in exact.keys() & kept:
        pruned[place] = bits(w)[place]
    return pruned


def reference_decode(data, dtype=BF16):
    """The bits of the padded matrix, read one group at a time as the format's description says."""
    slot, width = ("B", 128) if dtype.itemsize == 1 else ("H", 64)
    dense = np.zeros((64 * data.shape[1], width * data.shape[0]), slot)
    for across, down in np.ndindex(data.shape[:2]):
        block = data[across, down].tobytes()
        for index, (word,) in enumerate(struct.iter_unpack("<I", block[4096:])):
            plane, w, g, q = index // 128, index % 128 // 32, index % 32 // 4, index % 4
            for j in range(8):
                if dtype.itemsize == 1:
                    row, column = 16 * w + g + 8 * (q % 2), 64 * plane + 32 * (q // 2) + 4 * j
                else:
                    row, column = 16 * w + g + 8 * (j // 4), 16 * q + 4 * (j % 4)
                first, second = word >> 4 * j & 3, word >> 4 * j + 2 & 3
                assert (first, second) in ((0, 1), (2, 3)) if dtype == FP32 else first < second
                chunk, offset = divmod(column // 2 * dense.itemsize, 16)
                values = struct.unpack_from(f"<2{slot}", block, 64 * row + 16 * (chunk ^ (row >> 1 & 3)) + offset)
                dense[64 * down + row, [width * across + column + i for i in (first, second)]] = values
    return dense.view(f"u{dtype.itemsize}")
