"""Products drawn across cuSPARSELt's options, and what their results may be."""

import math
import random

import ml_dtypes
import numpy as np
from support.cusparselt_client import COLUMN, ROW, STRIP, TILE, TYPES, Case, Program, layouts

from kirigemm import jit, runtime
from kirigemm.compat import cusparselt
from kirigemm.compat.cusparselt import _kernels, _plans

FP8 = ("e4m3", "e5m2")
# The types of A and B, of C and of D, and the compute type: all that cuSPARSELt runs on Hopper.
COMBINATIONS = [
    *((kind, kind, kind, "32F") for kind in ("bf16", "fp16", "fp32")),
    ("fp16", "fp16", "fp16", "16F"),
    *(("int8", out, out, "32I") for out in ("int8", "int32", "fp16", "bf16")),
    *((kind, out, out, "32F") for kind in FP8 for out in ("fp16", "bf16", "fp32")),
    *((kind, c, kind, "32F") for kind in FP8 for c in ("fp16", "bf16")),
]
# How far a sum may be off, as a part of the sum of its terms' magnitudes.
_SUM_ERRORS = {"fp32": 2**-9, "e4m3": 2**-11, "e5m2": 2**-11, "16F": 2**-8}
_FP32_ERROR, _TANH_ERROR = 2**-20, 2**-11


def drawn(seed, beyond=False):
    """A case that cuSPARSELt 0.8.0 gets right. `beyond` adds what it refuses or gets wrong, and kirigemm runs."""
    rng = random.Random(seed)
    inputs, c, d, compute = COMBINATIONS[seed % len(COMBINATIONS)]
    m, n, k = (rng.randint(1, most) if beyond else 32 * rng.randint(1, most // 32) for most in (320, 320, 1024))
    ops, orders = (rng.randrange(2), rng.randrange(2)), [rng.choice((COLUMN, ROW)) for _ in "abc"]
    if TYPES[inputs][1].itemsize == 1:
        orders[:2] = COLUMN if ops[0] else ROW, ROW if ops[1] else COLUMN
    sparse, batches = rng.choice("ab"), rng.choice((1, 1, 2, 3))
    broadcast = rng.choice(("", "", "a", "b", "ab", *["c", "ac"] * beyond)) * (batches > 1)
    bias = rng.choice((None, "fp32" if "int" in c else c))
    vectors = rng.choice(((), ("alpha",), ("alpha", "beta"))) if inputs == "int8" or beyond else ()
    relu = (("ACTIVATION_RELU", 1),)
    activations = [(), (), relu, (*relu, ("ACTIVATION_RELU_THRESHOLD", 1.5), ("ACTIVATION_RELU_UPPERBOUND", 9.0))]
    if d in ("int8", *FP8) or (inputs in FP8 and d == "bf16"):
        activations += [(("ACTIVATION_GELU", 1),), (("ACTIVATION_GELU_SCALING", 0.75),)]
    splits = [(), (("SPLIT_K", 1),), (("SPLIT_K", -1), ("SPLIT_K_MODE", 2))]
    splits += [(("SPLIT_K", split), ("SPLIT_K_BUFFERS", 1)) for split in (2, 3) if beyond and split <= k]
    return Case(
        *(m, n, k, (inputs, inputs, c, d), compute, sparse, ops, tuple(orders)),
        padding=rng.choice((0, 32, *[1, 3] * beyond)),
        batches=batches,
        broadcast=broadcast,
        alpha=rng.choice((1.0, -0.375)) / (2048 if inputs == "int8" and (d != "int32" or seed % 2) else 1),
        beta=rng.choice((0.0, 0.0, 1.0, -0.5)),
        vectors=vectors,
        bias=bias,
        bias_stride=rng.choice((0, m, m + (3 if beyond else 32))) if bias and batches > 1 else 0,
        in_place=c == d and "c" not in broadcast and rng.random() < 0.3,
        matmul_attributes=rng.choice(activations),
        algorithm_attributes=(*rng.choice(splits), *[("CONFIG_ID", rng.randrange(64))] * (beyond and seed % 3 == 0)),
        method=rng.choice((STRIP, TILE)),
        second_form=rng.random() < 0.5 and (beyond or batches == 1 or sparse in broadcast),
        seed=seed,
    )


def precompile(cases):
    """Compiles the cases' products on every core, since each would take a second when it is first called."""
    sources = []
    for case in cases:
        with Program(cusparselt, case) as program:
            plan, arguments = _plans.plans[program.plan], program.scalars() | dict.fromkeys(("d_a", "d_b"), 4096)
            scaling, _ = _plans._addresses(plan, **arguments, d_c=4096, d_d=4096)
            sources += _kernels.planned(plan.recipe(scaling)).sources
    jit.compile_all(sources, runtime.device_info(0).arch)


def assert_right(case, values, result):
    """`result`, the memory of D, is the product of `values` within rounding, and its padding is untouched."""
    layout = layouts(case)["d"]
    low, high = (_rounded(bound, result.dtype) for bound in _bounds(case, values))
    found = layout.view(result).astype(np.float64)
    wrong = np.argwhere(~((low <= found) & (found <= high)))
    assert not len(wrong), [(place, low[*place], found[*place], high[*place]) for place in wrong[:3].tolist()]
    before = values["c" if case.in_place else "d"].copy()
    layout.view(before)[...] = layout.view(result)
    assert before.tobytes() == result.tobytes(), "the padding was written"


def _bounds(case, values):
    a, b, c = (layouts(case)[name].view(values[name]).astype(np.float64) for name in "abc")
    a, b = (matrix.swapaxes(1, 2) if op else matrix for matrix, op in zip((a, b), case.ops, strict=True))
    alpha, beta = (values[name].astype(np.float64)[:, None] for name in ("alpha", "beta"))
    terms = [alpha * (a @ b), 0 * c if case.vectors == ("alpha",) else beta * c]
    if case.bias:
        places = np.arange(case.batches)[:, None] * case.bias_stride + np.arange(case.m)
        terms.append(values["bias"].astype(np.float64)[places, None])
    error = _SUM_ERRORS.get(case.compute, _SUM_ERRORS.get(case.types[0], _FP32_ERROR))
    slack = error * abs(alpha) * (abs(a) @ abs(b)) + max(_FP32_ERROR, error * (case.compute == "16F")) * sum(
        map(abs, terms)
    )
    exact, attributes = sum(terms), dict(case.matmul_attributes)
    if attributes.get("ACTIVATION_GELU") or "ACTIVATION_GELU_SCALING" in attributes:
        gelu = exact / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (exact + 0.044715 * exact**3)))
        slack = 1.2 * slack + _TANH_ERROR * abs(exact)  # its slope stays under 1.2
        return (attributes.get("ACTIVATION_GELU_SCALING", 1) * bound for bound in (gelu - slack, gelu + slack))
    bounds = exact - slack, exact + slack
    if attributes.get("ACTIVATION_RELU"):
        threshold = attributes.get("ACTIVATION_RELU_THRESHOLD", 0)
        most = attributes.get("ACTIVATION_RELU_UPPERBOUND", np.inf)
        return (np.where(bound <= threshold, 0, np.minimum(bound, most)) for bound in bounds)
    return bounds


def _rounded(exact, dtype):
    if dtype.kind == "i":
        return np.rint(exact).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    most = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
    return exact.clip(-most, most).astype(dtype).astype(np.float64)
