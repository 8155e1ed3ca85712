"""Lowering turns a product into the launches that compute it. It needs no GPU and no operands."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kirigemm.dtypes import E4M3
from kirigemm.errors import InputError, UnsupportedError
from kirigemm.formats.quantized import Encoding
from kirigemm.hardware import Gpu
from kirigemm.kernels import families
from kirigemm.kernels.epilogue import fusion_of
from kirigemm.kernels.gemm import ALIGNMENT_BYTES, MAX_BATCH_DIMS, Epilogue, Gemm, Slot, View, check_sums_fit
from kirigemm.lowering import folding, packing, quantized
from kirigemm.lowering.product import Product
from kirigemm.lowering.rewrite import IN_PLACE, Address, Rewrite, Step, Steps, indices, offset, relocated
from kirigemm.model import selection
from kirigemm.model.pricing import copy_us
from kirigemm.model.selector import Selector
from kirigemm.problem import Kind, Limits
from kirigemm.settings import DEFAULT, Settings

__all__ = ["Lowering", "Step", "Steps", "build"]


def build(gemm: Gemm, gpu: Gpu, config: Any = None, settings: Settings = DEFAULT, has_allocator: bool = True) -> Steps:
    """Lowers a product that is given in a family's form, whose rules it need not keep."""
    check_sums_fit(gemm.problem.kind, gemm.problem.k)
    return Lowering(gpu, config, settings, has_allocator).steps(Product.of(gemm))


class InPlace(NamedTuple):
    """This is all that lowering settles before it selects, for a product whose launches are just its family's."""

    gemm: Gemm
    operands: tuple[Address, ...]
    selector: Selector


class Lowering(NamedTuple):
    """This holds all that decides a product's launches, besides the product."""

    gpu: Gpu
    config: Any = None  # None for the model's choice
    settings: Settings = DEFAULT
    has_allocator: bool = True  # without one, the model picks no config that needs a workspace
    expands: bool = False  # a quantised weight is expanded even where a kernel could read it

    def steps(self, product: Product) -> Steps:
        if product.is_empty:
            return Steps()
        if product.k == 0:
            return self._empty_sum(product)
        product = folding.simplified(product, into_n=not self.settings.batch_invariant)
        if not product.encoding:
            return self._multiplied(product, self._family(product.kind))
        backwards = {slot: True for slot, view in product.views.items() if packing.runs_backwards(view)}
        copies = packing.copied(product, backwards, self.settings.sm_budget)
        factors = quantized.with_row_factors(copies.product, product.encoding)
        return copies.around(factors.around(self._quantized(factors.product, product.encoding)))

    def in_place(self, product: Product) -> "InPlace | None":
        """Finds how the model's kernels read a product without batches, if that takes no copies and no other steps."""
        encoding = product.encoding
        if self.config or (encoding and (encoding.reordered or not self._runs_quantized(product))):
            return None
        factors = quantized.with_row_factors(product, encoding) if encoding else Rewrite(product, {})
        family = self._family(product.kind)
        copies = self._copies(factors.product, family, ())
        if copies.places:
            return None
        selector = self._selector(copies.product, family)
        return InPlace(copies.product.gemm, relocated(IN_PLACE, factors.places), selector)

    def configs(self, product: Product, counts: Sequence[int]) -> list[Any]:
        """Gives the model's choices for a product at many values of m, far more quickly than `steps` would."""
        if product.encoding:
            product = quantized.with_row_factors(product, product.encoding).product
            product = product if self._runs_quantized(product) else product._replace(kind=product.kind.expanded)
        family = self._family(product.kind)
        product = product._replace(kind=product.kind._replace(layout=families.named(family).layout_read(product.kind)))
        like = product.problem
        sizes = np.array([(m, like.n, like.k, like.batch, like.groups) for m in counts], np.int32)
        return list(self._selector(product, family).best_of_many(sizes).configs)

    def _family(self, kind: Kind) -> str:
        asked = self.settings.family if self.config is None else families.of_config(self.config)
        return families.running(kind, self.gpu, asked)

    def _selector(self, product: Product, family: str) -> Selector:
        limits = Limits(
            self.settings.sm_budget, self.settings.batch_invariant, self.has_allocator, product.groups.gathers
        )
        asked = None if family == "hopper" and not self.settings.family else family  # unasked, it borrows some tiles
        return selection.selector_for(product.kind, self.gpu, asked, limits, fusion_of(product.epilogue))

    def _empty_sum(self, product: Product) -> Steps:
        """Runs the epilogue alone, for a k of 0."""
        kind = product.kind.expanded if product.encoding else product.kind._replace(sparse=False)
        family, unforced = self._family(kind), self._replace(config=None)
        nothing = View(kind.x, (0, 0), (0,) * len(product.batch_shape))
        product = product.with_views({Slot.X: nothing, Slot.W: nothing._replace(dtype=kind.w)})
        product = folding.simplified(product._replace(kind=kind, encoding=None), into_n=False)
        if _reads_any_strides(family):
            return unforced._multiplied(product, family)
        if product.epilogue == Epilogue() and len(product.batch_shape) <= MAX_BATCH_DIMS:
            return Steps(packing.zeroed_output(product, self.settings.sm_budget))
        zeros = packing.with_zero_inputs(product, self.settings.sm_budget)
        return zeros.around(unforced._multiplied(zeros.product, family))

    def _runs_quantized(self, product: Product) -> bool:
        try:
            self._family(product.kind)
        except UnsupportedError:
            return False
        return not self.expands

    def _quantized(self, product: Product, encoding: Encoding) -> Steps:
        """Runs the weight as it is stored if a kernel can. One order of x's columns cannot serve a stack's many."""
        if not self._runs_quantized(product) or (encoding.reordered and any(product.views[Slot.W].batch_strides)):
            return self._expanded(product, encoding)
        try:
            gather = quantized.with_x_gathered(product, encoding, self.settings.sm_budget)
            return gather.around(self._multiplied(gather.product, self._family(product.kind)))
        except InputError:
            if self.config is None:
                raise
        return self._expanded(product, encoding)  # the config may be one that the model chose for the expanded weight

    def _expanded(self, product: Product, encoding: Encoding) -> Steps:
        if self.gpu.vendor != "nvidia":
            raise UnsupportedError(f"No kernel reads a quantised weight on {self.gpu.title}. Multiply by to_dense().")
        budget, is_fp8 = self.settings.sm_budget, product.kind.x is E4M3
        w = quantized.with_w_expanded(product, encoding, budget)
        x = quantized.with_x_expanded(w.product, budget) if is_fp8 else Rewrite(w.product, {})
        return w.around(x.around(self._multiplied(x.product, self._family(x.product.kind))))

    def _multiplied(self, product: Product, family: str) -> Steps:
        if len(product.batch_shape) > MAX_BATCH_DIMS:
            return self._repeated(product, family)
        first, *others = self._ways_to_copy(product, family)
        copies = min(first, *others, key=lambda way: self._time_us(way, family)) if others else first
        return copies.around(self._launched(copies.product, family))

    def _repeated(self, product: Product, family: str) -> Steps:
        """Repeats the same launches at each index of the smallest batch dimensions."""
        by_size = sorted(range(len(product.batch_shape)), key=product.batch_shape.__getitem__)
        outer, inner = by_size[:-MAX_BATCH_DIMS], sorted(by_size[-MAX_BATCH_DIMS:])
        every_index, strides_bytes, views = indices(product.batch_shape, outer), {}, {}
        for slot, view in product.views.items():
            unit_bytes = 1 if product.is_encoded(slot) else view.dtype.size_bytes
            strides_bytes[slot] = [view.batch_strides[dim] * unit_bytes for dim in outer]
            views[slot] = view._replace(aligned=view.aligned and math.gcd(*strides_bytes[slot]) % ALIGNMENT_BYTES == 0)
        once = self._multiplied(product.with_views(views).with_batches(inner), family)
        places = ({slot: Address(slot, offset(at, by)) for slot, by in strides_bytes.items()} for at in every_index)
        return once._replace(steps=tuple(itertools.chain.from_iterable(map(once.relocated, places))))

    def _ways_to_copy(self, product: Product, family: str) -> Iterator[Rewrite]:
        """Gives the way with the fewest copies, and then one whose further copies let a shared w be read just once."""
        fewest = self._copies(product, family, ())
        yield fewest
        if not _reads_any_strides(family) and packing.shared_dims(fewest.product):
            for forced in ((Slot.X,), (Slot.OUT,), (Slot.X, Slot.OUT)):
                other = self._copies(product, family, forced)
                if other.product.m > fewest.product.m:
                    yield other
                    return

    def _copies(self, product: Product, family: str, forced: tuple[Slot, ...]) -> Rewrite:
        """Settles the layout, and copies the operands that the family cannot use as they lie."""
        x_by_rows = Slot.X in forced or packing.is_k_major(product, Slot.X)
        layout = "tn"[x_by_rows] + "nt"[product.is_encoded(Slot.W) or packing.is_k_major(product, Slot.W)]
        kind = product.kind._replace(layout=families.named(family).layout_read(product.kind._replace(layout=layout)))
        by_rows = {Slot.X: kind.x_is_k_major, Slot.W: kind.w_is_k_major}

        def is_usable(slot: Slot) -> bool:
            if slot in by_rows and not _reads_any_strides(family):
                return product.is_encoded(slot) or packing.is_readable(product, slot, by_rows[slot])
            return not packing.runs_backwards(product.views[slot])

        copied = {slot: by_rows.get(slot, True) for slot in product.views if slot in forced or not is_usable(slot)}
        return packing.copied(product._replace(kind=kind), copied, self.settings.sm_budget)

    def _time_us(self, copies: Rewrite, family: str) -> float:
        """A copy that the sizes alone call for is in the model's latency too, but alike for every way."""
        copies_us = copy_us(copies.scratch_bytes, self.gpu) + (len(copies.places) - 1) * copy_us(0, self.gpu)
        return float(self._selector(copies.product, family).best(copies.product.problem).latency_us + copies_us)

    def _launched(self, product: Product, family: str) -> Steps:
        gemm, latency_us = product.gemm, 0.0
        if self.config is None:
            choice = self._selector(product, family).best(gemm.problem)
            if product.encoding and choice.expands:
                return self._expanded(product, product.encoding)
            latency_us = choice.latency_us
        config = choice.config if self.config is None else families.fitted(self.config, gemm)
        launches, workspace_bytes = families.launch(gemm, config, self.gpu)
        return Steps(
            tuple(Step(each, IN_PLACE) for each in launches), workspace_bytes, gemm.problem, config, latency_us
        )


def _reads_any_strides(family: str) -> bool:
    """The copy is built by NVRTC, which AMD's cards lack, so their family does without it."""
    return family == "triton"
