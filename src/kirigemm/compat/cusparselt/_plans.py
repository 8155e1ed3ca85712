"""Plans, and the calls that multiply."""

from collections.abc import Callable
from ctypes import c_float, c_size_t
from dataclasses import dataclass, field

from kirigemm import settings
from kirigemm.compat.cusparselt import _search
from kirigemm.compat.cusparselt._algorithms import Selection, selections
from kirigemm.compat.cusparselt._enums import MatmulDescAttribute
from kirigemm.compat.cusparselt._handles import Handle, Registry, handles
from kirigemm.compat.cusparselt._kernels import Recipe, Scaling, bound, planned
from kirigemm.compat.cusparselt._products import Product, products
from kirigemm.compat.cusparselt._status import FIRST_ADDRESS, check_address, entry, invalid
from kirigemm.kernels.gemm import ALIGNMENT_BYTES, scalars

# Programs allocate whatever size they are told, and the driver refuses to allocate nothing.
MIN_BUFFER_BYTES = 256

_BIAS_POINTER = MatmulDescAttribute.BIAS_POINTER
_UNSCALED, _SCALED, _ADDS_C = Scaling


@dataclass(slots=True)
class Plan:
    """It follows its descriptor and its selection, whose attributes may be set at any time."""

    handle: Handle
    settings: settings.Settings
    product: Product
    selection: Selection
    # By bias and scaling: the terms and the algorithm last seen, the launches for them, and their workspace's size.
    ready: dict[tuple[bool, Scaling], tuple[object, object, Callable[..., object], int]] = field(default_factory=dict)

    def recipe(self, scaling: Scaling) -> Recipe:
        product, algorithm = self.product, self.selection.algorithm
        biased = bool(product.others.get(_BIAS_POINTER))
        return Recipe(self.handle, self.settings, product.operands, product.terms, algorithm, biased, scaling)

    @property
    def workspace_bytes(self) -> int:
        """Enough for any alpha and beta."""
        return max(planned(self.recipe(scaling)).scratch_bytes for scaling in (_UNSCALED, _ADDS_C))


plans: Registry[Plan] = Registry("plan")


@entry
def matmul_plan_init(handle: int, matmul_descr: int, alg_selection: int) -> int:
    """A plan, under the `kirigemm.options` now in force. Its kernel is compiled when it first multiplies."""
    plan = Plan(handles[handle], settings.current(), products[matmul_descr], selections[alg_selection])
    planned(plan.recipe(_UNSCALED))  # refuses what the card cannot run
    return plans.add(plan)


@entry
def matmul_plan_destroy(plan_ptr: int) -> None:
    """Ends a plan. Work that it has queued, or that a graph has captured, is not affected."""
    plans.destroy(plan_ptr)


@entry
def matmul_get_workspace(handle: int, plan: int) -> int:
    """The bytes of device memory to give `matmul` and `matmul_search`."""
    handles[handle]
    return max(plans[plan].workspace_bytes, MIN_BUFFER_BYTES)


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
    found = plans[plan]
    if handles[handle] != found.handle:
        raise invalid("The plan was made for another device than this handle's.")
    product = found.product
    scaling, addresses = _addresses(product, alpha, d_a, d_b, beta, d_c, d_d)
    key = _BIAS_POINTER in product.others and product.others[_BIAS_POINTER] != 0, scaling
    ready = found.ready.get(key)
    if ready is None or ready[0] is not product.terms or ready[1] is not found.selection.algorithm:
        recipe = found.recipe(scaling)
        ready = found.ready[key] = recipe.terms, recipe.algorithm, bound(recipe), planned(recipe).scratch_bytes
    ready[2](_first_stream(streams, num_streams), *addresses, _workspace(workspace) if ready[3] else 0)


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
    found = plans[plan]
    if handles[handle] != found.handle:
        raise invalid("The plan was made for another device than this handle's.")
    scaling, addresses = _addresses(found.product, alpha, d_a, d_b, beta, d_c, d_d)
    recipe, stream = found.recipe(scaling), _first_stream(streams, num_streams)
    workspace = _workspace(workspace) if planned(recipe).scratch_bytes else 0
    found.selection.algorithm = _search.fastest(recipe, stream, (*addresses, workspace))


def _addresses(
    product: Product, alpha: int, d_a: int, d_b: int, beta: int, d_c: int, d_d: int
) -> tuple[Scaling, tuple[int, ...]]:
    """What the call asks of the epilogue, and what goes in each `Slot`."""
    every = d_a | d_b | d_c | d_d
    if every % ALIGNMENT_BYTES or every >> 63 or min(d_a, d_b, d_c, d_d) < FIRST_ADDRESS:  # one test for the usual case
        for name, address in {"d_a": d_a, "d_b": d_b, "d_c": d_c, "d_d": d_d}.items():
            check_address(name, address, ALIGNMENT_BYTES)
    x, w = (d_b, d_a) if product.operands.a.structured else (d_a, d_b)
    terms, bias = product.terms, product.others.get(_BIAS_POINTER, 0)
    check_address("alpha", alpha, 4)
    if terms.alpha_vector_scaling and not terms.beta_vector_scaling:
        return _SCALED, (x, w, d_d, 0, 0, 0, alpha, bias, 0, 0)
    check_address("beta", beta, 4)
    if terms.alpha_vector_scaling:
        return _ADDS_C, (x, w, d_d, 0, 0, 0, alpha, bias, beta, d_c)
    alpha_value, beta_value = c_float.from_address(alpha).value, c_float.from_address(beta).value
    if alpha_value == 1 and beta_value == 0:
        return _UNSCALED, (x, w, d_d, 0, 0, 0, 0, bias, 0, 0)
    return _ADDS_C if beta_value else _SCALED, (x, w, d_d, scalars(alpha_value, beta_value), 0, 0, 0, bias, 0, d_c)


def _first_stream(streams: int, num_streams: int) -> int:
    if num_streams < 0:
        raise invalid(f"num_streams must not be negative, but is {num_streams}.")
    return c_size_t.from_address(check_address("streams", streams)).value if num_streams else 0


def _workspace(workspace: int) -> int:
    return check_address("This plan's workspace", workspace, ALIGNMENT_BYTES)
