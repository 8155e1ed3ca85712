"""Products drawn across cuSPARSELt's options, and what their results may be."""

import math
import random
from unittest import mock

import ml_dtypes
import numpy as np
from support.cusparselt_client import COLUMN, ROW, STRIP, TILE, TYPES, Case, Program, layouts

from kirigemm import jit, runtime
from kirigemm.compat import cusparselt
from kirigemm.compat.cusparselt import _multiply, _plans
from kirigemm.compat.cusparselt._kernels import Scaling, planned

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
_SUM_ERRORS = {"fp32": 2**-9, "e4m3": 2**-9, "e5m2": 2**-9, "16F": 2**-8}
_KERNELS = 3 * len(COMBINATIONS)
_FP32_ERROR, _TANH_ERROR = 2**-20, 2**-11


def drawn(seed, beyond=False):
    """A case that cuSPARSELt 0.8.0 gets right. `beyond` adds what it refuses or gets wrong, and kirigemm runs.

    Seeds that lie `_KERNELS` apart agree in what is compiled into a kernel, and differ in the rest.
    """
    fixed, rng = random.Random(seed % _KERNELS), random.Random(seed + _KERNELS)
    inputs, c, d, compute = COMBINATIONS[seed % len(COMBINATIONS)]
    tokens, entries, k = (32 * fixed.randint(1, most) - beyond * rng.randrange(32) for most in (10, 10, 32))
    batches, scaled, adds_c, biased, by_vectors = fixed.choice((1, 1, 3)), *(fixed.random() < 0.5 for _ in range(4))
    shared_weights = batches > 1 and fixed.random() < 0.4
    gelu = d in ("int8", *FP8) or (inputs in FP8 and d == "bf16")
    relu, bounds = (("ACTIVATION_RELU", 1),), (("ACTIVATION_RELU_THRESHOLD", 1.5), ("ACTIVATION_RELU_UPPERBOUND", 9.0))
    gelus = [(("ACTIVATION_GELU", 1),), (("ACTIVATION_GELU_SCALING", 0.75),)]
    activations = fixed.choice([[()], [relu, relu + bounds], *[gelus] * (2 * gelu)])

    sparse, dense = rng.sample("ab", 2)
    ops = rng.randrange(2), rng.randrange(2)
    along_k = {"a": COLUMN if ops[0] else ROW, "b": ROW if ops[1] else COLUMN}
    orders = dict(along_k)
    if TYPES[inputs][1].itemsize > 1:
        orders[sparse] = rng.choice((COLUMN, ROW))
        orders[dense] = fixed.choice((along_k[dense], COLUMN + ROW - along_k[dense]))
    broadcast = sparse * shared_weights + rng.choice(("", dense, *"c" * beyond)) * (batches > 1)
    settings = [(), (("SPLIT_K", -1),), (("SEARCH_ITERATIONS", 1),), (("SPLIT_K", 1),)]
    settings += [(("SPLIT_K_MODE", 2),)] * (inputs == "bf16" and batches == 1)
    settings += [(("CONFIG_ID", rng.randrange(64)),), (("SPLIT_K", 2), ("SPLIT_K_BUFFERS", 1))] * (2 * beyond * (k > 1))
    return Case(
        *((entries, tokens) if sparse == "a" else (tokens, entries)),
        *(k, (inputs, inputs, c, d), compute, sparse, ops, (orders["a"], orders["b"], rng.choice((COLUMN, ROW)))),
        padding=rng.choice((0, 32, *[1, 3] * beyond)),
        batches=batches,
        broadcast=broadcast,
        alpha=(rng.choice((2, -0.375)) if scaled else 1)
        / (2048 if inputs == "int8" and (scaled or d != "int32") else 1),
        beta=rng.choice((1.0, -0.5)) * adds_c,
        vectors=("alpha", *["beta"] * adds_c) if by_vectors and (inputs == "int8" or beyond) else (),
        bias=("fp32" if "int" in c else c) if biased else None,
        bias_stride=rng.choice((0, entries, entries + (3 if beyond else 32))) if biased and batches > 1 else 0,
        in_place=c == d and "c" not in broadcast and rng.random() < 0.3,
        matmul_attributes=rng.choice(activations),
        algorithm_attributes=rng.choice(settings),
        method=rng.choice((STRIP, TILE)),
        second_form=rng.random() < 0.5 and (beyond or batches == 1 or shared_weights),
        seed=seed,
    )


def precompile(cases):
    """Compiles the cases' products on every core, since each would take a second when it is first called."""
    sources = []
    for case in cases:
        scaling = Scaling.ALPHA_AND_BETA if case.beta else Scaling.NONE if case.alpha == 1 else Scaling.ALPHA
        with Program(cusparselt, case) as program:
            sources += planned(_plans.plans[program.plan].recipe(scaling)).sources
    jit.compile_all(sources, runtime.device_info(0).arch)


def cold_and_warm(program):
    """The memory of D after a plan's first multiply, which its second must give again by the short way."""
    first, output = program.multiply(), "c" if program.case.in_place else "d"
    program.memory[output].write(program.values[output])
    with mock.patch.object(_multiply, "_cold_matmul", side_effect=AssertionError("the call was not warm")):
        assert program.multiply().tobytes() == first.tobytes()
    return first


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
    across = -1 if case.sparse == "a" else -2
    alpha, beta = (np.expand_dims(values[name].astype(np.float64), across) for name in ("alpha", "beta"))
    terms = [alpha * (a @ b), 0 * c if case.vectors == ("alpha",) else beta * c]
    if case.bias:
        places = np.arange(case.batches)[:, None] * case.bias_stride + np.arange(case.entries)
        terms.append(np.expand_dims(values["bias"].astype(np.float64)[places], across))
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
