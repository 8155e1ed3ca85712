"""The calls that multiply."""

import functools
from ctypes import c_float, c_size_t
from typing import Any

from kirigemm.compat.cusparselt import _repeats, _search
from kirigemm.compat.cusparselt._enums import MatmulDescAttribute
from kirigemm.compat.cusparselt._handles import handles
from kirigemm.compat.cusparselt._kernels import Scaling
from kirigemm.compat.cusparselt._plans import Plan, plans
from kirigemm.compat.cusparselt._repeats import Call
from kirigemm.compat.cusparselt._status import check_address, entry, invalid, translated
from kirigemm.errors import KirigemmError
from kirigemm.kernels.gemm import ALIGNMENT_BYTES, scalars

# Cells for what a call does not have in host memory.
_ONE, _ZERO, _DEFAULT_STREAM = c_float(1), c_float(0), c_size_t(0)
_UNSCALED, _SCALED, _ADDS_C = Scaling  # members are slow to look up


def matmul(
    handle: int,
    plan: int,
    alpha: int,
    d_a: int,
    d_b: int,
    beta: int,
    d_c: int,
    d_d: int,
    workspace: int,
    streams: int,
    num_streams: int,
) -> None:
    """Queues the product on the first of `streams`, a host array. The structured operand is the compressed one.

    `alpha` and `beta` are host addresses of a float32. With vector scaling they are device addresses of vectors.
    """
    arguments = handle, plan, alpha, d_a, d_b, beta, d_c, d_d, workspace, streams, num_streams
    try:
        call = _repeats.calls.get(arguments)
    except TypeError:  # an integer of a kind that has no hash
        call = None
    if call is None or call.alpha_cell.value != call.alpha or call.beta_cell.value != call.beta:
        _, _, call = _prepared(*arguments)
    try:
        call.run(call.stream_cell.value, *call.addresses)
    except KirigemmError as error:
        raise translated(error) from error


@entry
def matmul_search(
    handle: int,
    plan: int,
    alpha: int,
    d_a: int,
    d_b: int,
    beta: int,
    d_c: int,
    d_d: int,
    workspace: int,
    streams: int,
    num_streams: int,
) -> None:
    """Times the model's best few configs, waits, and sets `CONFIG_ID` to the fastest. It writes D many times."""
    found, scaling, call = _prepared(handle, plan, alpha, d_a, d_b, beta, d_c, d_d, workspace, streams, num_streams)
    found.selection.change(_search.fastest(found.recipe(scaling), call.stream_cell.value, call.addresses))


@entry
def _prepared(*arguments: int) -> tuple[Plan, Scaling, Call]:
    handle, plan, alpha, d_a, d_b, beta, d_c, d_d, workspace, streams, num_streams = arguments
    found = plans[plan]
    recipe = found.made
    if handles[handle] != recipe.handle:
        raise invalid("The plan was made for another device than this handle's.")
    check_address("d_a", d_a, ALIGNMENT_BYTES)
    check_address("d_b", d_b, ALIGNMENT_BYTES)
    check_address("d_c", d_c, ALIGNMENT_BYTES)
    check_address("d_d", d_d, ALIGNMENT_BYTES)
    if num_streams < 0:
        raise invalid(f"num_streams must not be negative, but is {num_streams}.")
    stream_cell = _cell(c_size_t, "streams", streams) if num_streams else _DEFAULT_STREAM
    bias = found.product.others[MatmulDescAttribute.BIAS_POINTER] if recipe.biased else 0
    if recipe.biased:
        check_address("This plan's BIAS_POINTER", bias, recipe.operands.bias_dtype.size_bytes)

    if recipe.terms.alpha_vector_scaling:
        alpha_cell, beta_cell = _ONE, _ONE if recipe.terms.beta_vector_scaling else _ZERO
        alphas, betas = check_address("alpha", alpha, 4), check_address("beta", beta, 4) if beta_cell is _ONE else 0
    else:
        alpha_cell, beta_cell = _cell(c_float, "alpha", alpha), _cell(c_float, "beta", beta)
        alphas = betas = 0
    alpha_value, beta_value = alpha_cell.value, beta_cell.value
    scaling = _ADDS_C if beta_value else _UNSCALED if alpha_value == 1 else _SCALED

    run, needs_workspace = found.launches(scaling)
    scratch = check_address("This plan's workspace", workspace, ALIGNMENT_BYTES) if needs_workspace else 0
    x, w = (d_b, d_a) if recipe.operands.a.structured else (d_a, d_b)
    word = 0 if scaling is _UNSCALED else scalars(alpha_value, beta_value)
    addresses = x, w, d_d, word, 0, 0, alphas, bias, betas, d_c, scratch  # as in `Slot`
    call = Call(alpha_cell, alpha_value, beta_cell, beta_value, stream_cell, run, addresses)
    _repeats.remember(arguments, call)
    return found, scaling, call


@functools.lru_cache(256)
def _cell(kind: Any, name: str, address: int) -> Any:
    """A view of host memory. It holds only the address, so it serves whatever lies there at a later call."""
    return kind.from_address(check_address(name, address))
