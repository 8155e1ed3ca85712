"""Mistakes that a program can make, under the status that cuSPARSELt 0.8.0 answers on an H200.

Each is a function of a `Program`, beside words from kirigemm's reason.
"""

import numpy as np
from support.cusparselt_client import COLUMN, ROW, Case

_CELL = np.ones(2, np.int32)
CELL = _CELL.ctypes.data
INT8 = Case(types=("int8",) * 4, compute="32I")


def _call(function, *arguments):
    """In `arguments`, a name stands for that object of the program, or for the address of that operand."""

    def call(program):
        def value(argument):
            if argument in ("a", "b", "d"):
                return program.memory[argument].address
            return program.matrix("a") if argument == "matrix" else getattr(program, argument)

        getattr(program.library, function)(*(value(each) if isinstance(each, str) else each for each in arguments))

    return call


def _describe(**changes):
    return lambda program: program.describe(**changes)


def _combine(**changes):
    """A tuple stands for the matrix that `describe` makes of it."""
    return lambda program: program.combine(
        **{name: program.describe(*value) if isinstance(value, tuple) else value for name, value in changes.items()}
    )


def _set(target, name, value, size=None):
    return lambda p: p.set(p.matrix("a") if target == "matrix" else getattr(p, target), name, value, size)


def _multiply(function, **changes):
    return lambda program: program.multiply(function, **changes)


def _of(case, mistake=lambda program: program.product):
    def call(program):
        with type(program)(program.library, case) as other:
            mistake(other)

    return call


def _unequal_batches(name):
    return lambda program: (program.set(program.matrix(name), "NUM_BATCHES", 2), program.product)


def _set_the_largest_id(program):
    program.set(program.algorithm, "CONFIG_ID", program.get(program.algorithm, "CONFIG_MAX_ID"))


_CALLS = {
    "get_version": ("handle",),
    "matmul_alg_selection_init": ("handle", "product", 0),
    "matmul_plan_init": ("handle", "product", "algorithm"),
    "matmul_get_workspace": ("handle", "plan"),
    "sp_mma_compressed_size": ("handle", "plan"),
    "sp_mma_compressed_size2": ("handle", "matrix"),
    "sp_mma_prune": ("handle", "product", "a", "b", 1, 0),
    "sp_mma_prune2": ("handle", "matrix", 1, 0, "a", "b", 1, 0),
    "sp_mma_prune_check": ("handle", "product", "a", "d", 0),
    "sp_mma_prune_check2": ("handle", "matrix", 1, 0, "a", "d", 0),
    "sp_mma_compress": ("handle", "plan", "a", "b", "d", 0),
    "sp_mma_compress2": ("handle", "matrix", 1, 0, "a", "b", "d", 0),
    **{
        f"{prefix}_{verb}_attribute": ("handle", target, 0, CELL, 4)
        for prefix, target in {"mat_desc": "matrix", "matmul_desc": "product", "matmul_alg": "algorithm"}.items()
        for verb in ("set", "get")
    },
}


def with_argument(function, place, value):
    """A right call of the function, but for one argument."""
    arguments = _CALLS[function]
    return _call(function, *arguments[:place], value, *arguments[place + 1 :])


# Each place of an object among those calls' arguments.
OBJECT_PLACES = [
    (function, place)
    for function, arguments in _CALLS.items()
    for place, argument in enumerate(arguments)
    if isinstance(argument, str) and len(argument) > 1
]
_ATTRIBUTE_CALLS = [function for function in _CALLS if function.endswith("attribute")]
_NULL_POINTERS = {"sp_mma_prune": (2, 3), "sp_mma_prune_check": (2, 3), "sp_mma_compress": (2, 3)}
_NULL_POINTERS |= {"sp_mma_prune2": (4, 5), "sp_mma_prune_check2": (4, 5), "sp_mma_compress2": (4, 5, 6)}

_INVALID = [
    *((with_argument(function, place, 0), "is null") for function, place in OBJECT_PLACES),
    *((with_argument(f, place, 0), "is null") for f, places in _NULL_POINTERS.items() for place in places),
    *((with_argument(function, 2, 99), "attribute is 99") for function in _ATTRIBUTE_CALLS),
    *((with_argument(function, 3, 0), "data must be an address") for function in _ATTRIBUTE_CALLS),
    *((with_argument(function, 4, 8), "takes 4 bytes") for function in _ATTRIBUTE_CALLS),
    *((with_argument(f, 3, 2), "op is 2") for f in ("sp_mma_prune2", "sp_mma_prune_check2", "sp_mma_compress2")),
    (with_argument("sp_mma_prune", 4, 2), "prune_alg is 2"),
    (with_argument("matmul_alg_selection_init", 2, 1), "alg is 1"),
    (_call("get_property", 3), "property_type is 3"),
    *((_describe(structured=kind, **{size: 0}), "at least 1") for kind in (False, True) for size in ("rows", "cols")),
    (_describe(rows=-16), "at least 1"),
    (_describe(ld=48), "a row has 64"),
    (_describe(rows=128, order=COLUMN), "a column has 128"),
    (_describe(ld=8, alignment=8), "ld is 8"),
    (_describe(order=0), "order is 0"),
    (_describe(kind=1), "value_type is 1"),
    (_describe(structured=True, sparsity=1), "sparsity is 1"),
    *((_combine(**{name: 0}), "is null") for name in ("handle", "mat_a", "mat_b", "mat_c", "mat_d")),
    *((_combine(**{name: 3}), f"{name} is 3") for name in ("op_a", "op_b", "compute_type")),
    (_combine(op_a=2), "op_a is 2"),
    (_combine(op_a=1), r"op\(A\) is 128 x 64"),
    (_combine(mat_c=(False, 32, 96, 96)), "C is 32 x 96"),
    (_combine(mat_d=(False, 64, 64, 96)), "D is 64 x 64"),
    (_combine(mat_a=(False, 64, 128, 128)), "Exactly one"),
    (_combine(mat_b=(True, 96, 128, 128)), "Exactly one"),
    *((_combine(**{name: (True, 64, 96, 96)}), "neither C nor D") for name in ("mat_c", "mat_d")),
    *((_unequal_batches(name), "same NUM_BATCHES") for name in "abc"),
    (_set("matrix", "NUM_BATCHES", 0), "at least 1"),
    *((_set("matrix", "BATCH_STRIDE", stride), "must be 0 or at least") for stride in (-1, 64 * 128 - 8)),
    (_set("matrix", "BATCH_STRIDE", 0, size=4), "takes 8 bytes"),
    *((_set("product", "BIAS_STRIDE", stride), "64 entries") for stride in (-1, 63)),
    (_of(Case(sparse="b"), _set("product", "BIAS_STRIDE", 64)), "96 entries"),
    (_set("product", "ACTIVATION_RELU_UPPERBOUND", np.nan), "must not be nan"),
    (_set("product", "ACTIVATION_RELU_THRESHOLD", np.inf), "must not be inf"),
    (_of(INT8, _set("product", "ACTIVATION_GELU_SCALING", np.inf)), "must not be inf"),
    *((_set("product", name, 1), "not bf16 to bf16") for name in ("ACTIVATION_GELU", "ACTIVATION_GELU_SCALING")),
    (_of(Case(types=("e4m3", "e4m3", "fp16", "fp16")), _set("product", "ACTIVATION_GELU", 1)), "not e4m3 to fp16"),
    (_set("algorithm", "CONFIG_MAX_ID", 1), "not set"),
    (_set_the_largest_id, "CONFIG_ID must be"),
    *(
        (_set("algorithm", name, value), f"{name} must be")
        for name, values in {
            "CONFIG_ID": (-1,),
            "SPLIT_K": (-2, 0, 129),
            "SPLIT_K_MODE": (0, 3, 6, 7),
            "SPLIT_K_BUFFERS": (-1, 1),
        }.items()
        for value in values
    ),
    *(
        (_multiply(function, **changes), reason)
        for function in ("matmul", "matmul_search")
        for changes, reason in [
            *(({name: 0}, "is null") for name in ("handle", "plan")),
            *(({name: 0}, f"{name} must be an address") for name in ("alpha", "beta", "d_a", "d_b", "d_c", "d_d")),
            ({"num_streams": -1}, "not be negative"),
            ({"num_streams": 1}, "streams must be an address"),
        ]
    ),
]
_UNSUPPORTED = [
    *((_describe(alignment=alignment), "multiple of 16") for alignment in (0, 8, 24)),
    (_combine(compute_type=0), "COMPUTE_32I"),
    (_combine(mat_b=(False, 96, 128, 128, 16, 2)), "bf16 by fp16"),
    (_of(Case(types=("bf16", "bf16", "fp32", "fp32"))), "to fp32"),
    (_of(Case(types=("e4m3", "e5m2", "bf16", "bf16"))), "e4m3 by e5m2"),
    (_of(Case(types=("e4m3", "e4m3", "fp32", "e4m3"))), "with fp32 C"),
    (_of(Case(types=INT8.types, compute="32I", ops=(0, 0))), "k contiguous"),
    (_of(Case(types=("e4m3", "e4m3", "bf16", "bf16"), orders=(COLUMN, ROW, ROW))), "k contiguous"),
    (_combine(mat_d=(False, 64, 96, 128)), "same order and leading"),
    (_combine(mat_d=(False, 64, 96, 96, 16, 14, COLUMN)), "same order and leading"),
]
MISTAKES = [
    *((3, *each) for each in _INVALID),
    *((10, *each) for each in _UNSUPPORTED),
    (7, lambda program: program.get(program.product, "SPARSE_MAT_POINTER"), "not read back"),
]
