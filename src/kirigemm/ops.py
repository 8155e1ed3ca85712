"""The two multiplies, and the way that a call takes when it is not warm."""

import math
import sys
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from kirigemm import reference, warm
from kirigemm.errors import InputError, InputTypeError
from kirigemm.kernels.hopper import Config
from kirigemm.operands import Operand, Product, read_product
from kirigemm.plan import ALIGNMENT_BYTES, Matrix, Plan, make_plan, merged
from kirigemm.runtime.arrays import Array, TorchArray, describe
from kirigemm.warm import run as _run_warm


def linear(x: Any, w: Any, *, out: Any = None, config: Config | None = None) -> Any:
    """`x[..., k] @ w[n, k].T`, of shape [..., n], in bf16 or fp16 with fp32 sums.

    The operands are torch, CuPy, NumPy or DLPack arrays of any strides, and one of them may be a `SparseMatrix`.
    On a GPU the work is queued on the current stream; host arrays take a plain reference path. The result goes into
    `out`, or into a new contiguous array. `config` forces a kernel in place of the model's choice.
    """
    y = _run_warm(x, w, out, config, True)
    return _general_way()(x, w, out, config, True) if y is None else y


def matmul(a: Any, b: Any, *, out: Any = None, config: Config | None = None) -> Any:
    """`a[..., k] @ b[k, n]`, of shape [..., n]. In all else it is `linear(a, b.T)`.

    The kernel reads `b` in place when it is the transpose of a row-major matrix, and otherwise through a copy.
    """
    y = _run_warm(a, b, out, config, False)
    return _general_way()(a, b, out, config, False) if y is None else y


def _general_way() -> Callable[..., Any]:
    # torch.compile would otherwise try to compile every Python function that a cold call runs, the model's included.
    if "torch._dynamo" in sys.modules:
        hidden: Callable[..., Any] = sys.modules["torch"].compiler.disable(_multiply)
        return hidden
    return _multiply


def _multiply(a: object, b: object, out: object, config: Config | None, linear: bool) -> Any:
    if config is not None and not isinstance(config, Config):
        raise InputTypeError(f"config must be a Config, such as select(...).config, not {type(config).__name__}.")
    product = read_product(a, b, out, linear=linear)
    dense = product.dense
    if dense.device is None:
        return _on_host(product)

    result = dense.empty(product.shape) if product.out is None else product.out
    arrays = [product.left.array, product.right.array, result]
    stream = _common_stream(arrays)
    plan = _plan(product, result, dense.device, config)
    arrays += [dense.empty(shape) for shape in plan.scratch_shapes]
    plan.run(stream, [array.address for array in arrays])
    if product.out is not None:
        result.mark_written()
    for array in arrays:
        array.hand_back()

    if isinstance(dense, TorchArray):
        new_shapes = [product.shape] if product.out is None else []
        warm.remember((a, b, out, config, linear), plan, dense, new_shapes + plan.scratch_shapes)
    return result.owner


def _common_stream(arrays: list[Array]) -> int:
    """Each library orders its work, and the reuse of its memory, by its own current stream."""
    one_of_each = {type(array): array for array in arrays}.values()
    streams = {array.stream() for array in one_of_each}
    if len(streams) > 1:
        raise InputError(
            "The operands come from libraries whose current streams differ. "
            "Make one stream current in both, or convert the operands to one library."
        )
    return streams.pop()


def _plan(product: Product, result: Array, device: int, config: Config | None) -> Plan:
    x, w = _input_matrix(product.left, 0), _input_matrix(product.right, 1)
    dims = list(zip(result.shape, result.strides, strict=True))
    leading = len(product.left.shape) - 1
    rows, columns = dims[:leading], dims[leading:]
    if product.left.sparse:  # only the kernel's weight can be sparse, so it computes the transpose
        x, w, rows, columns = w, x, columns, rows
    out = Matrix(2, merged(rows), columns[0] if columns else (1, 1), result.address % ALIGNMENT_BYTES == 0)
    return make_plan(product.problem, device, x, w, out, config)


def _input_matrix(operand: Operand, slot: int) -> Matrix:
    array, k = operand.array, operand.shape[operand.k_axis]
    if operand.sparse:
        return Matrix(slot, (), (k, 1), aligned=True)
    rows = zip(operand.without_k(array.shape), operand.without_k(array.strides), strict=True)
    return Matrix(slot, merged(rows), (k, array.strides[operand.k_axis]), array.address % ALIGNMENT_BYTES == 0)


def _on_host(product: Product) -> Any:
    values = reference.linear(_host_rows(product.left), _host_rows(product.right)).reshape(product.shape)
    if product.out is None:
        return product.dense.from_numpy(values)
    product.out.numpy()[...] = values
    product.out.mark_written()
    return product.out.owner


def _host_rows(operand: Operand) -> NDArray[Any]:
    values = (describe(operand.sparse.to_dense()) if operand.sparse else operand.array).numpy()
    rows = math.prod(operand.without_k(operand.shape))
    return values.swapaxes(operand.k_axis, -1).reshape(rows, operand.shape[operand.k_axis])
