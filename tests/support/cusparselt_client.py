"""A program written against nvmath's cuSPARSELt bindings, which runs on any module that has their interface."""

import contextlib
import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from kirigemm import runtime

COLUMN, ROW = 1, 2
TILE, STRIP = 0, 1
# By name, the value of `CudaDataType` and the NumPy type.
TYPES = {
    "fp32": (0, np.dtype(np.float32)),
    "fp16": (2, np.dtype(np.float16)),
    "int8": (3, np.dtype(np.int8)),
    "int32": (10, np.dtype(np.int32)),
    "bf16": (14, np.dtype(ml_dtypes.bfloat16)),
    "e4m3": (28, np.dtype(ml_dtypes.float8_e4m3fn)),
    "e5m2": (29, np.dtype(ml_dtypes.float8_e5m2)),
}
COMPUTE = {"32I": 0, "16F": 1, "32F": 2}


@dataclass(frozen=True)
class Case:
    """`D[m, n] = act(alpha * op(A) @ op(B) + beta * C + bias)`. Strings and pairs go by operand, from A on."""

    m: int = 64
    n: int = 96
    k: int = 128
    types: tuple[str, str, str, str] = ("bf16",) * 4
    compute: str = "32F"
    sparse: str = "a"
    ops: tuple[int, int] = (0, 1)
    orders: tuple[int, int, int] = (ROW, ROW, ROW)
    padding: int = 0  # elements after each line, and after each matrix
    batches: int = 1
    broadcast: str = ""
    alpha: float = 1.0
    beta: float = 0.0
    vectors: tuple[str, ...] = ()  # of "alpha" and "beta"
    bias: str | None = None  # its type
    bias_stride: int = 0
    in_place: bool = False
    matmul_attributes: tuple[tuple[str, float], ...] = ()
    algorithm_attributes: tuple[tuple[str, int], ...] = ()
    method: int = STRIP
    second_form: bool = False
    seed: int = 0

    @property
    def entries(self):
        """Of a bias or a vector of scales: one for each row of D if A is structured, and else for each column."""
        return self.m if self.sparse == "a" else self.n


@dataclass(frozen=True)
class Layout:
    rows: int
    cols: int
    ld: int
    type: str
    order: int
    batches: int
    batch_stride: int

    @property
    def elements(self):
        return (self.batches - 1) * self.batch_stride + self.ld * (self.rows if self.order == ROW else self.cols)

    def view(self, flat):
        strides = (self.batch_stride, *((self.ld, 1) if self.order == ROW else (1, self.ld)))
        shape = (self.batches, self.rows, self.cols)
        return np.ndarray(shape, flat.dtype, flat, strides=[stride * flat.itemsize for stride in strides])


def layouts(case):
    shapes = [(case.m, case.k)[:: -1 if case.ops[0] else 1], (case.k, case.n)[:: -1 if case.ops[1] else 1]]
    orders, found = (*case.orders, case.orders[2]), {}
    for name, shape, kind, order in zip("abcd", [*shapes, *[(case.m, case.n)] * 2], case.types, orders, strict=True):
        lines, length = shape if order == ROW else shape[::-1]
        stride = 0 if name in case.broadcast else lines * (length + case.padding) + case.padding
        found[name] = Layout(*shape, length + case.padding, kind, order, case.batches, stride)
    return found


def operands(case):
    """The memory of each operand, padding and all."""
    rng = np.random.default_rng(case.seed)

    def draw(count, kind):
        return (rng.integers(-128, 128, count) if "int" in kind else rng.standard_normal(count)).astype(TYPES[kind][1])

    values = {name: draw(layout.elements, layout.type) for name, layout in layouts(case).items()}
    for name in ("alpha", "beta"):
        spread = rng.uniform(0.5, 1.5, case.entries) if name in case.vectors else np.ones(1)
        values[name] = (getattr(case, name) * spread).astype(np.float32)
    if case.bias:
        values["bias"] = draw(case.entries + (case.batches - 1) * case.bias_stride, case.bias)
    return values


@functools.cache
def context():
    return runtime.Context(0)


def on_device(values):
    memory = runtime.Memory(context(), values.nbytes)
    memory.write(values)
    return memory


class Program(contextlib.ExitStack):
    """The calls of one case. Each object is made when it is first asked for, and destroyed with the program."""

    def __init__(self, library, case=Case()):
        super().__init__()
        self.library, self.case, self.layouts, self.stream = library, case, layouts(case), 0
        self.handle = self.owned(library.init(), library.destroy)
        self._matrices = {}

    def owned(self, made, destroy):
        self.callback(destroy, made)
        return made

    def describe(self, structured=False, rows=64, cols=64, ld=64, alignment=16, kind=14, order=ROW, sparsity=0):
        init = self.library.structured_descriptor_init if structured else self.library.dense_descriptor_init
        made = init(self.handle, rows, cols, ld, alignment, kind, order, *[sparsity] * structured)
        return self.owned(made, self.library.mat_descriptor_destroy)

    def matrix(self, name):
        if name not in self._matrices:
            layout = self.layouts[name]
            sizes = layout.rows, layout.cols, layout.ld
            made = self.describe(name == self.case.sparse, *sizes, 16, TYPES[layout.type][0], layout.order)
            if layout.batches > 1:
                self.set(made, "NUM_BATCHES", layout.batches)
                self.set(made, "BATCH_STRIDE", layout.batch_stride)
            self._matrices[name] = made
        return self._matrices[name]

    def combine(self, **changes):
        arguments = {"handle": self.handle, "op_a": self.case.ops[0], "op_b": self.case.ops[1]}
        arguments |= {f"mat_{name}": self.matrix(name) for name in "abcd"}
        made = self.library.matmul_descriptor_init(**arguments | {"compute_type": COMPUTE[self.case.compute]} | changes)
        return self.owned(made, self.library.matmul_descriptor_destroy)

    @functools.cached_property
    def product(self):
        made = self.combine()
        for name, value in self.case.matmul_attributes:
            self.set(made, name, value)
        for name in self.case.vectors:
            self.set(made, f"{name.upper()}_VECTOR_SCALING", 1)
        if self.case.bias:
            self.set(made, "BIAS_POINTER", self.memory["bias"].address)
        if self.case.bias_stride:
            self.set(made, "BIAS_STRIDE", self.case.bias_stride)
        return made

    @functools.cached_property
    def algorithm(self):
        made = self.library.matmul_alg_selection_init(self.handle, self.product, 0)
        self.owned(made, self.library.matmul_alg_selection_destroy)
        for name, value in self.case.algorithm_attributes:
            self.set(made, name, value)
        return made

    @functools.cached_property
    def plan(self):
        made = self.library.matmul_plan_init(self.handle, self.product, self.algorithm)
        return self.owned(made, self.library.matmul_plan_destroy)

    def attribute(self, name):
        """Its value, its type, its setter and its getter."""
        families = {"MatDesc": "mat_desc", "MatmulDesc": "matmul_desc", "MatmulAlg": "matmul_alg"}
        for enumeration, prefix in families.items():
            if (member := getattr(self.library, f"{enumeration}Attribute").__members__.get(name)) is not None:
                functions = (getattr(self.library, f"{prefix}_{verb}_attribute") for verb in ("set", "get"))
                return member, getattr(self.library, f"get_{prefix}_attribute_dtype")(member), *functions
        raise KeyError(name)

    def set(self, target, name, value, size=None):
        member, kind, setter, _ = self.attribute(name)
        cell = np.array([value, 0], kind)
        setter(self.handle, target, member, cell.ctypes.data, cell.itemsize if size is None else size)

    def get(self, target, name, size=None):
        member, kind, _, getter = self.attribute(name)
        cell = np.full(2, -77, kind)
        getter(self.handle, target, member, cell.ctypes.data, cell.itemsize if size is None else size)
        return cell[0].item()

    @functools.cached_property
    def values(self):
        return operands(self.case)

    @functools.cached_property
    def memory(self):
        return {name: on_device(values) for name, values in self.values.items()}

    def read(self, name):
        context().synchronize()
        return self.memory[name].read(self.values[name].dtype)

    def _sparse_call(self, function, first_form, *arguments):
        side = self.case.sparse
        if self.case.second_form:
            function, first = f"{function}2", (self.matrix(side), int(side == "a"), self.case.ops[side == "b"])
        else:
            first = (getattr(self, first_form),)
        getattr(self.library, function)(self.handle, *first, self.memory[side].address, *arguments, self.stream)

    def prune(self):
        """In place. Returns the memory of the pruned operand."""
        side = self.case.sparse
        self._sparse_call("sp_mma_prune", "product", self.memory[side].address, self.case.method)
        self.values[side] = self.read(side)
        return self.values[side]

    def check(self, preset=0):
        flag = on_device(np.array([preset], np.int32))
        self._sparse_call("sp_mma_prune_check", "product", flag.address)
        context().synchronize()
        return int(flag.read(np.int32)[0])

    def compressed_sizes(self):
        if self.case.second_form:
            return self.library.sp_mma_compressed_size2(self.handle, self.matrix(self.case.sparse))
        return self.library.sp_mma_compressed_size(self.handle, self.plan)

    def compress(self):
        for name, size in zip(("compressed", "buffer"), self.compressed_sizes(), strict=True):
            self.memory[name] = runtime.Memory(context(), max(size, 16))
        self._sparse_call("sp_mma_compress", "plan", self.memory["compressed"].address, self.memory["buffer"].address)

    def arguments(self):
        """Those of `matmul`, by name."""
        if "compressed" not in self.memory:
            self.compress()
        case, memory = self.case, self.memory
        memory["workspace"] = runtime.Memory(context(), self.library.matmul_get_workspace(self.handle, self.plan) + 16)
        self._streams = np.array([self.stream], np.intp)
        sources = {name: name for name in "abcd"} | {case.sparse: "compressed"} | ({"d": "c"} if case.in_place else {})
        return {
            "handle": self.handle,
            "plan": self.plan,
            **{
                name: memory[name].address if name in case.vectors else self.values[name].ctypes.data
                for name in ("alpha", "beta")
            },
            **{f"d_{name}": memory[source].address for name, source in sources.items()},
            "workspace": memory["workspace"].address,
            "streams": self._streams.ctypes.data if self.stream else 0,
            "num_streams": int(self.stream != 0),
        }

    def multiply(self, function="matmul", **changes):
        """Returns the memory of D."""
        getattr(self.library, function)(**self.arguments() | changes)
        return self.read("c" if self.case.in_place else "d")
