"""This binds a product again at other counts of rows, and repeats only the work that depends on that count."""

from collections.abc import Callable
from typing import Any

from kirigemm import _native
from kirigemm.kernels import families, hopper
from kirigemm.kernels.gemm import Gemm, Launches, Slot, View
from kirigemm.launch import Launch
from kirigemm.lowering.bind import Bound, bound
from kirigemm.lowering.product import Product
from kirigemm.lowering.rewrite import Step, Steps
from kirigemm.lowering.steps import Lowering


def binder(product: Product, lowering: Lowering, device: int) -> Callable[[int, int], Bound]:
    """Takes a product without batches whose output lies by rows. Neither its m nor any later one may be 1.

    The function takes m and the column stride of x's block scales. Where the kernel reads every operand in place, it
    only selects a config and describes its launches. A Hopper kernel that it has bound before has a template for that.
    """

    def in_full(m: int, scales_stride: int) -> Bound:
        scales = product.views.get(Slot.X_SCALES)
        views = {Slot.X_SCALES: _with_column_stride(scales, scales_stride)} if scales else {}
        return bound(lowering.steps(product.with_views(views)._replace(m=m)), device)

    if (settled := lowering.in_place(product)) is None:
        return in_full
    like, best, gpu = settled.gemm, settled.selector.best, lowering.gpu
    templates: dict[object, hopper.Template] = {}
    firsts: dict[object, tuple[tuple[Launch, ...], _native.Sequence]] = {}

    def anew(made: Launches, config: Any) -> Bound:
        steps = tuple([Step(each, settled.operands) for each in made.launches])
        return bound(Steps(steps, made.workspace_bytes, config=config), device)

    def in_place(m: int, scales_stride: int) -> Bound:
        problem = like.problem._with_m(m)
        choice = best(problem)
        if choice.expands:
            return in_full(m, scales_stride)
        config, scales = choice.config, like.x_scales and _with_column_stride(like.x_scales, scales_stride)
        gemm = Gemm(problem, like.x, like.w, like.out, (), like.epilogue, scales)
        if problem.n == 1 or not isinstance(config, hopper.Config):
            return anew(families.launch(gemm, config, gpu), config)
        if (key := hopper.Template.key(config)) not in templates:
            templates[key] = hopper.Template(gemm, config, gpu)
        launches, workspace_bytes = made = templates[key].launches(gemm, config)
        form = (key, *map(type, launches[0].parameters))  # a single wave has no map of the output
        if form not in firsts:
            firsts[form] = launches, anew(made, config).sequence
        first_launches, first = firsts[form]
        return Bound(first.changed(first_launches, launches), workspace_bytes, config)

    return in_place


def _with_column_stride(view: View, stride: int) -> View:
    row_stride, _ = view.strides
    return View(view.dtype, (row_stride, stride), (), view.aligned)
