"""Plans."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kirigemm import settings
from kirigemm.compat.cusparselt import _repeats
from kirigemm.compat.cusparselt._algorithms import Algorithm, Selection, selections
from kirigemm.compat.cusparselt._enums import MatmulDescAttribute
from kirigemm.compat.cusparselt._handles import Registry, handles
from kirigemm.compat.cusparselt._kernels import Recipe, Scaling, bound, planned
from kirigemm.compat.cusparselt._products import Product, check_agreement, products
from kirigemm.compat.cusparselt._status import entry, invalid

# Programs allocate whatever size they are told, and the driver refuses to allocate nothing.
MIN_BUFFER_BYTES = 256


@dataclass(slots=True)
class Plan:
    """The product as it was when the plan was made. Only the selection and the bias's address are followed."""

    made: Recipe
    product: Product
    selection: Selection
    # For the algorithm last seen, the launches and whether they need the workspace. A recipe is slow to hash.
    ready: dict[Scaling, tuple[Algorithm, Callable[..., object], bool]] = field(default_factory=dict)

    def recipe(self, scaling: Scaling) -> Recipe:
        return self.made._replace(algorithm=self.selection.algorithm, scaling=scaling)

    def launches(self, scaling: Scaling) -> tuple[Callable[..., object], bool]:
        ready = self.ready.get(scaling)
        if ready is None or ready[0] is not self.selection.algorithm:
            recipe = self.recipe(scaling)
            ready = self.ready[scaling] = recipe.algorithm, bound(recipe), planned(recipe).scratch_bytes > 0
        return ready[1:]


plans: Registry[Plan] = Registry("plan")


@entry
def matmul_plan_init(handle: int, matmul_descr: int, alg_selection: int) -> int:
    """A plan, under the `kirigemm.options` now in force. Its kernel is compiled when it first multiplies."""
    library, product, selection = handles[handle], products[matmul_descr], selections[alg_selection]
    operands, terms = product.operands, product.terms
    check_agreement(operands)
    if operands.d.distinct_batches != operands.a.num_batches:
        raise invalid(f"D must have {operands.a.num_batches} batches, as A has, and so a BATCH_STRIDE that is not 0.")
    if terms.beta_vector_scaling:
        terms = terms._replace(alpha_vector_scaling=1)
    biased = bool(product.others.get(MatmulDescAttribute.BIAS_POINTER))
    recipe = Recipe(library, settings.current(), operands, terms, selection.algorithm, biased, Scaling.NONE)
    planned(recipe)  # refuses what the card cannot run
    return plans.add(Plan(recipe, product, selection))


@entry
def matmul_plan_destroy(plan_ptr: int) -> None:
    """Ends a plan. Work that it has queued, or that a graph has captured, is not affected."""
    plans.destroy(plan_ptr)
    _repeats.forget()


@entry
def matmul_get_workspace(handle: int, plan: int) -> int:
    """The bytes of device memory to give `matmul` and `matmul_search`, whatever alpha and beta are."""
    handles[handle]
    return max(MIN_BUFFER_BYTES, *(planned(plans[plan].recipe(scaling)).scratch_bytes for scaling in Scaling))
