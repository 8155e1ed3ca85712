"""A selector serves one kind of product on one card: it finds the family that runs it, and that family's menus."""

import dataclasses
import heapq
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kirigemm.errors import UnsupportedError
from kirigemm.hardware import Gpu
from kirigemm.kernels import families, portable, tiled_counts, triton
from kirigemm.kernels.epilogue import PLAIN, Fusion
from kirigemm.kernels.hopper.candidates import candidates
from kirigemm.model.choice import RUNNERS_UP, Choice, Explanation, Selections, Sizes
from kirigemm.model.library import library_menu
from kirigemm.model.menu import ALL, AlignedMenus, Menu, Menus, WideningMenus
from kirigemm.model.pricing import OperandTypes
from kirigemm.problem import Kind, Limits, Problem

_LATENCY = operator.attrgetter("latency_us")


class Selector:
    """Unless a family is named, a kind that none runs is priced all the same, if the card has its types.

    A quantised weight has up to two routes: a kernel that reads it, and its expansion for a dense kernel.
    """

    best: Callable[[Problem], Choice]

    def __init__(self, kind: Kind, gpu: Gpu, family: str | None, limits: Limits, fusion: Fusion = PLAIN) -> None:
        if limits.sm_budget and limits.sm_budget >= gpu.sm_count:
            limits = limits._replace(sm_budget=None)
        self.notes: tuple[str, ...] = ()
        self.family: str | None = None
        self.routes: list[Menus] = []
        for read in dict.fromkeys((kind, kind.expanded if gpu.vendor == "nvidia" else kind)):  # NVRTC builds expansion
            # The two routes differ in their bits, and a choice between them would depend on m. A stack is too large,
            # and an expansion is quick only on the whole card.
            if self.routes and (limits.batch_invariant or not limits.workspace or kind.grouped or limits.sm_budget):
                break
            try:
                self.family = families.running(read, gpu, self.family or family)
                self.routes.append(_menus(kind, read, gpu, self.family, limits, fusion, borrows=family is None))
            except UnsupportedError as error:
                refusal = error
        if not self.routes:
            gpu.peak_flops(kind)  # refuses a type that the card lacks
            if family is not None:
                raise refusal
            self.notes = (f"No kernel of kirigemm's runs this, so the time is that of a typical one. {refusal}",)
            self.routes.append(library_menu(kind, gpu, limits))
        self.notes += families.cautions(self.family, kind.x.name, gpu)
        is_borrowed = gpu.evidence != "calibrated" and "constants" in gpu.origins
        self._evidence = (f"Constants: {gpu.origins['constants']}.",) if is_borrowed else ()
        self.best = self.routes[0].best if len(self.routes) == 1 else self._best_of_routes

    def ranked(self, problem: Problem, most: int = ALL) -> list[Choice]:
        choices = heapq.merge(*(route.at(problem).ranked(problem, most) for route in self.routes), key=_LATENCY)
        return list(choices)[:most] or [self.best(problem)]  # which says why there is none

    def best_of_many(self, sizes: Sizes) -> Selections:
        found, *others = (route.best_of_many(sizes) for route in self.routes)
        for other in others:
            is_better = other.latencies_us < found.latencies_us
            found = Selections(*(np.where(is_better, new, old) for new, old in zip(other, found, strict=True)))
        return found

    def explained(self, problem: Problem) -> Explanation:
        route = min(self.routes, key=lambda route: route.best(problem).latency_us)
        explanation = route.at(problem).explained(problem)
        return dataclasses.replace(
            explanation,
            family=self.family_of(explanation.choice),
            runners_up=tuple(self.ranked(problem, 1 + RUNNERS_UP)[1:]),
            notes=self.notes + self._evidence,
        )

    def family_of(self, choice: Choice) -> str | None:
        return self.family and families.of_config(choice.config)

    def _best_of_routes(self, problem: Problem) -> Choice:
        reading, expanding = self.routes
        return expanding.at(problem).best(problem, reading.best(problem))


class _Borrowed(NamedTuple):
    """Stands among the Hopper family's candidates for another family's config, which no shape changes."""

    whole: Any

    def config(self, *_: int) -> Any:
        return self.whole


def _menus(stored: Kind, kind: Kind, gpu: Gpu, family: str, limits: Limits, fusion: Fusion, *, borrows: bool) -> Menus:
    """Makes a family's menus for `kind`, to which operands of the `stored` kind are first expanded if they differ.

    If it `borrows`, the Hopper family's menu also has the portable one's configs for thin outputs.
    """
    read = kind._replace(layout=families.named(family).layout_read(kind))
    operands = OperandTypes.of(read, gpu)._replace(
        aligns_inputs=family != "triton",  # which reads any operands where they lie
        turns_x=read.x_is_k_major != kind.x_is_k_major,
        turns_w=read.w_is_k_major != kind.w_is_k_major,
        stored_x_bytes=stored.x_bits / 8 * (stored.x is not kind.x),
        stored_w_bytes=stored.w_bits / 8 * (stored != kind),
    )
    if family == "triton":
        return AlignedMenus(
            kind,
            lambda aligned: Menu.of_tiled(gpu, kind, operands, triton.candidates(kind, gpu, limits, aligned).items()),
        )
    if family == "portable":

        def within(limits: Limits) -> Menu:
            return Menu.of_tiled(gpu, read, operands, portable.candidates(kind, gpu, limits).items())

        return WideningMenus(within(limits._replace(workspace=False)), lambda: within(limits), portable.is_long)
    refusals = [(each, each.refusal(gpu, limits)) for each in candidates(read, fusion)]
    allowed = [each for each, reason in refusals if not reason]
    kernels = [each.counts(gpu, limits) for each in allowed]
    menu = Menu(gpu, operands, allowed, kernels, (reason for _, reason in refusals if reason), completed=True)
    if not borrows or stored != kind or not portable.lends(kind):
        return menu
    return WideningMenus(menu, lambda: _with_borrowed(menu, read, operands, limits), portable.is_thin)


def _with_borrowed(menu: Menu, kind: Kind, operands: OperandTypes, limits: Limits) -> Menu:
    borrowed = portable.thin_candidates(kind, menu.gpu, limits)
    entries = [*menu.entries, *map(_Borrowed, borrowed)]
    kernels = [*menu.kernels, *(tiled_counts.counts(kernel, kind, menu.gpu) for kernel in borrowed.values())]
    return Menu(menu.gpu, operands, entries, kernels, menu.refusals, completed=True)
