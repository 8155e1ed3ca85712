"""A menu holds the configs for one kind of product on one card, and turns their prices into choices."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from kirigemm import _native_pricing as native
from kirigemm.errors import UnsupportedError
from kirigemm.hardware import Gpu
from kirigemm.kernels import tiled_counts
from kirigemm.kernels.counts import REJECTIONS, Counts, Loop
from kirigemm.kernels.tiled import Tiled
from kirigemm.kernels.triton import Alignment
from kirigemm.model import pricing
from kirigemm.model.choice import RUNNERS_UP, Choice, Explanation, Selections, Sizes
from kirigemm.model.pricing import OperandTypes, Shape
from kirigemm.problem import Kind, Problem

ALL = 2**31  # of the choices

_TERMS = {
    "multiply_us": "tensor cores",
    "smem_us": "shared memory",
    "load_us": "loads",
    "instruction_us": "instructions",
    "wait_us": "latency",
    "between_tiles_us": "between tiles",
    "l2_us": "L2",
    "llc_us": "LLC",
    "dram_us": "DRAM",
    "power_us": "power",
}
_OWN_TERMS = {Loop.THREAD: {"multiply_us": "vector units"}} | {
    loop: {"load_us": "TMA"} for loop in Loop if loop >= Loop.SPECIALISED
}
# By loop, the names of the side-by-side terms and then of the other things that can bound a kernel.
_BOUNDS = [(*map((_TERMS | _OWN_TERMS.get(loop, {})).get, native.SIDE_BY_SIDE), "launch", "copy") for loop in Loop]


class Menu:
    """A menu has the counts of each of `entries`, and `refusals` says why others were left out.

    An entry is a config. With `completed`, it is instead a candidate, whose `config` takes what follows from the shape.
    """

    def __init__(
        self,
        gpu: Gpu,
        operands: OperandTypes,
        entries: Sequence[Any],
        kernels: Sequence[Counts],
        refusals: Iterable[str] = (),
        *,
        completed: bool = False,
    ) -> None:
        self.gpu, self.entries, self.kernels, self.refusals = gpu, entries, kernels, list(refusals)
        self.native = pricing.native_menu(gpu, operands, kernels)
        self._bounds: list[Any] = [_BOUNDS[kernel.loop] for kernel in kernels]
        self._expands, self._completed = operands.stored_w_bytes > 0, completed

    @classmethod
    def of_tiled(cls, gpu: Gpu, kind: Kind, operands: OperandTypes, described: Iterable[tuple[Any, Tiled]]) -> "Menu":
        """Takes configs with their kernels. Ties go by the kernels' fields, and only then by the order given."""
        entries, kernels, refusals = [], [], []
        for config, kernel in sorted(described, key=lambda pair: pair[1]):
            if reason := tiled_counts.refusal(kernel, kind, gpu):
                refusals.append(reason)
            else:
                entries.append(config)
                kernels.append(tiled_counts.counts(kernel, kind, gpu))
        return cls(gpu, operands, entries, kernels, refusals)

    def at(self, problem: Problem) -> "Menu":
        return self

    def best(self, problem: Problem, rival: Choice | None = None) -> Choice:
        """Gives the quickest entry, or the rival if no entry beats that."""
        m, n, k, groups = problem.m, problem.n, problem.k, problem.groups and problem.weights
        if rival and not self.native.might_beat(m, n, k, problem.batch, groups, rival.latency_us):
            return rival
        pick = self.native.best(m, n, k, problem.batch, groups)
        return rival if rival and pick.kernel >= 0 and rival.latency_us <= pick.latency_us else self._choice(pick)

    def ranked(self, problem: Problem, most: int = ALL) -> list[Choice]:
        return [self._choice(pick) for pick in self.native.ranked(*Shape.of(problem), most)]

    def choice_of(self, problem: Problem, kernel: int) -> Choice:
        """Prices one of the entries, even on a shape that rejects it."""
        return self._choice(self.native.pick(*Shape.of(problem), kernel))

    def best_of_many(self, sizes: Sizes) -> Selections:
        schedules, latencies_us = np.empty((len(sizes), 4), np.int64), np.empty(len(sizes))
        self.native.best_of_many(pricing.shapes(sizes), schedules, latencies_us)
        kernels, *rest = schedules.T
        if kernels.min(initial=0) < 0:
            raise self._nothing_launches()
        if not self._completed:
            return Selections(np.fromiter(self.entries, object, len(self.entries))[kernels], latencies_us)
        shared = functools.cache(lambda kernel, *schedule: self.entries[kernel].config(*schedule))
        configs = map(shared, kernels.tolist(), *(each.tolist() for each in rest))
        return Selections(np.fromiter(configs, object, len(sizes)), latencies_us)

    def explained(self, problem: Problem) -> Explanation:
        shape = Shape.of(problem)
        pick = self.native.best(*shape)
        choice, terms = self._choice(pick), self.native.details(*shape, pick.kernel)
        in_turn_us = {"prologue": terms["prologue_us"], "main loop": terms["loop_us"], "epilogue": terms["epilogue_us"]}
        more_us = {"reduction": terms["reduction_us"]}
        more_us["to roofline"] = terms["roofline_us"] - sum(in_turn_us.values()) - terms["reduction_us"]
        more_us["expansion"] = terms["expansion_us"]
        more_us["copy of " + " and ".join(name for name in "xw" if terms[f"copied_{name}_bytes"])] = terms["copy_us"]
        named = zip(self._bounds[pick.kernel], native.SIDE_BY_SIDE, strict=False)
        reasons = [*self.refusals, *(REJECTIONS[each] for each in self.native.rejections(*shape))]
        return Explanation(
            problem=problem,
            gpu=self.gpu.title,
            choice=choice,
            tiles=int(terms["tiles"]),
            waves=int(terms["waves"]),
            side_by_side_us={name: terms[term] for name, term in named if name != "LLC" or self.gpu.llc_bytes},
            in_turn_us=in_turn_us | {name: us for name, us in more_us.items() if us > 0},
            runners_up=tuple(self.ranked(problem, 1 + RUNNERS_UP)[1:]),
            rejected=dict(collections.Counter(filter(None, reasons)).most_common()),
        )

    def _choice(self, pick: native.Pick) -> Choice:
        kernel = pick.kernel
        if kernel < 0:
            raise self._nothing_launches()
        config = self.entries[kernel].config(*pick.schedule) if self._completed else self.entries[kernel]
        return Choice(config, pick.latency_us, self._bounds[kernel][pick.bound], self.gpu.evidence, self._expands)

    def _nothing_launches(self) -> UnsupportedError:
        reasons = "".join(f" For some, {reason}." for reason in dict.fromkeys(self.refusals))
        return UnsupportedError(f"No config can launch on {self.gpu.title}.{reasons}")


class AlignedMenus:
    """Triton compiles a config apart for sizes that are not multiples of 16, so each alignment has its own menu."""

    def __init__(self, kind: Kind, menu_for: Callable[[Alignment], Menu]) -> None:
        self._kind, self._menu_for = kind, functools.cache(menu_for)

    def at(self, problem: Problem) -> Menu:
        return self._menu_for(Alignment.of(problem.m, problem.n, problem.k, self._kind))

    def best(self, problem: Problem) -> Choice:
        return self.at(problem).best(problem)

    def best_of_many(self, sizes: Sizes) -> Selections:
        found = Selections.empty(len(sizes))
        m, n, k, *_ = sizes.T
        x, w, out = Alignment.of(m, n, k, self._kind)
        classes = np.asarray(4 * x + 2 * w + out)
        for each in np.flatnonzero(np.bincount(classes)):
            rows = np.flatnonzero(classes == each)
            menu = self._menu_for(Alignment(*(bool(each & bit) for bit in (4, 2, 1))))
            found.configs[rows], found.latencies_us[rows] = menu.best_of_many(sizes[rows])
        return found


class WideningMenus:
    """Holds a usual menu, and a wider one that is made only when a shape `wants` it, given its m, n and k."""

    def __init__(self, usual: Menu, wider: Callable[[], Menu], wants: Callable[[Any, Any, Any], Any]) -> None:
        self._usual, self._wider, self._wants = usual, functools.cache(wider), wants

    def at(self, problem: Problem) -> Menu:
        return self._wider() if self._wants(problem.m, problem.n, problem.k) else self._usual

    def best(self, problem: Problem) -> Choice:
        return (self._wider() if self._wants(problem.m, problem.n, problem.k) else self._usual).best(problem)

    def best_of_many(self, sizes: Sizes) -> Selections:
        found, (m, n, k, *_) = self._usual.best_of_many(sizes), sizes.T
        if len(rows := np.flatnonzero(self._wants(m, n, k))):
            found.configs[rows], found.latencies_us[rows] = self._wider().best_of_many(sizes[rows])
        return found


Menus = Menu | AlignedMenus | WideningMenus
