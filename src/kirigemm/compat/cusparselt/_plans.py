"""Plans, and the calls that multiply."""

import functools
from collections.abc import Callable
from ctypes import c_float, c_size_t
from dataclasses import dataclass, field
from typing import Any

from kirigemm import settings
from kirigemm.compat.cusparselt import _search
from kirigemm.compat.cusparselt._algorithms import Algorithm, Selection, selections
from kirigemm.compat.cusparselt._enums import MatmulDescAttribute
from kirigemm.compat.cusparselt._handles import Handle, Registry, handles
from kirigemm.compat.cusparselt._kernels import Recipe, Scaling, bound, planned
from kirigemm.compat.cusparselt._products import Operands, Terms, check_agreement, products
from kirigemm.compat.cusparselt._status import FIRST_ADDRESS, check_address, entry, invalid
from kirigemm.kernels.gemm import ALIGNMENT_BYTES, Slot, scalars

# Programs allocate whatever size they are told, and the driver refuses to allocate nothing.
MIN_BUFFER_BYTES = 256

# Looking a member up would take a noticeable part of a call.
_BIAS_POINTER, _BIAS_SLOT = MatmulDescAttribute.BIAS_POINTER, Slot.BIAS
_UNSCALED, _SCALED, _ADDS_C = Scaling


@dataclass(slots=True)
class Plan:
    """The product as it was when the plan was made. The selection and the pointers are followed as they change."""

    handle: Handle
    settings: settings.Settings
    operands: Operands
    terms: Terms
    pointers: dict[MatmulDescAttribute, int]
    selection: Selection
    # By bias and scaling: the algorithm last seen, the launches for it, and whether they need the workspace.
    ready: dict[tuple[bool, Scaling], tuple[Algorithm, Callable[..., object], bool]] = field(default_factory=dict)

    def recipe(self, scaling: Scaling) -> Recipe:
        biased = bool(self.pointers.get(_BIAS_POINTER))
        return Recipe(self.handle, self.settings, self.operands, self.terms, self.selection.algorithm, biased, scaling)


plans: Registry[Plan] = Registry("plan")


@entry
def matmul_plan_init(handle: int, matmul_descr: int, alg_selection: int) -> int:
    """A plan, under the `kirigemm.options` now in force. Its kernel is compiled when it first multiplies."""
    product = products[matmul_descr]
    operands = product.operands
    plan = Plan(handles[handle], settings.current(), operands, product.terms, product.others, selections[alg_selection])
    check_agreement(operands)
    if operands.a.num_batches > 1 and not operands.d.batch_stride:
        raise invalid("D's BATCH_STRIDE is 0, so that its batches would overwrite each other.")
    planned(plan.recipe(_UNSCALED))  # refuses what the card cannot run
    return plans.add(plan)


@entry
def matmul_plan_destroy(plan_ptr: int) -> None:
    """Ends a plan. Work that it has queued, or that a graph has captured, is not affected."""
    plans.destroy(plan_ptr)


@entry
def matmul_get_workspace(handle: int, plan: int) -> int:
    """The bytes of device memory to give `matmul` and `matmul_search`, whatever alpha and beta are."""
    handles[handle]
    return max(MIN_BUFFER_BYTES, *(planned(plans[plan].recipe(scaling)).scratch_bytes for scaling in Scaling))


@entry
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

    `alpha` and `beta` are host addresses of a float32, or with vector scaling device addresses of one for each row.
    """
    found = _plan(handle, plan)
    scaling, addresses = _addresses(found, alpha, d_a, d_b, beta, d_c, d_d)
    stream, key = _first_stream(streams, num_streams), (addresses[_BIAS_SLOT] != 0, scaling)
    ready = found.ready.get(key)
    if ready is None or ready[0] is not found.selection.algorithm:
        recipe = found.recipe(scaling)
        ready = found.ready[key] = recipe.algorithm, bound(recipe), planned(recipe).scratch_bytes > 0
    _, run, needs_workspace = ready
    run(stream, *addresses, _workspace(workspace) if needs_workspace else 0)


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
    found = _plan(handle, plan)
    scaling, addresses = _addresses(found, alpha, d_a, d_b, beta, d_c, d_d)
    recipe, stream = found.recipe(scaling), _first_stream(streams, num_streams)
    workspace = _workspace(workspace) if planned(recipe).scratch_bytes else 0
    found.selection.algorithm = _search.fastest(recipe, stream, (*addresses, workspace))


def _plan(handle: int, plan: int) -> Plan:
    found = plans[plan]
    if handles[handle] != found.handle:
        raise invalid("The plan was made for another device than this handle's.")
    return found


def _addresses(
    plan: Plan, alpha: int, d_a: int, d_b: int, beta: int, d_c: int, d_d: int
) -> tuple[Scaling, tuple[int, ...]]:
    """What the call asks of the epilogue, and what goes in each `Slot`."""
    every = d_a | d_b | d_c | d_d
    if every % ALIGNMENT_BYTES or every >> 63 or min(d_a, d_b, d_c, d_d) < FIRST_ADDRESS:  # one test for the usual case
        for name, address in {"d_a": d_a, "d_b": d_b, "d_c": d_c, "d_d": d_d}.items():
            check_address(name, address, ALIGNMENT_BYTES)
    x, w = (d_b, d_a) if plan.operands.a.structured else (d_a, d_b)
    terms, bias = plan.terms, plan.pointers.get(_BIAS_POINTER, 0)
    if bias:
        check_address("BIAS_POINTER", bias, plan.operands.bias_dtype.size_bytes)
    if terms.alpha_vector_scaling:
        vectors = x, w, d_d, 0, 0, 0, check_address("alpha", alpha, 4), bias
        if terms.beta_vector_scaling:
            return _ADDS_C, (*vectors, check_address("beta", beta, 4), d_c)
        return _SCALED, (*vectors, 0, 0)
    alpha_value, beta_value = _cell(c_float, "alpha", alpha).value, _cell(c_float, "beta", beta).value
    if alpha_value == 1 and beta_value == 0:
        return _UNSCALED, (x, w, d_d, 0, 0, 0, 0, bias, 0, 0)
    return _ADDS_C if beta_value else _SCALED, (x, w, d_d, scalars(alpha_value, beta_value), 0, 0, 0, bias, 0, d_c)


def _first_stream(streams: int, num_streams: int) -> int:
    if num_streams < 0:
        raise invalid(f"num_streams must not be negative, but is {num_streams}.")
    return _cell(c_size_t, "streams", streams).value if num_streams else 0


@functools.lru_cache(256)
def _cell(kind: Any, name: str, address: int) -> Any:
    """A view of host memory. It holds only the address, so it serves whatever lies there at a later call."""
    return kind.from_address(check_address(name, address))


def _workspace(workspace: int) -> int:
    return check_address("This plan's workspace", workspace, ALIGNMENT_BYTES)
