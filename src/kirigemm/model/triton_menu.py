"""Triton compiles a config apart for sizes that are not multiples of 16, so each alignment has a menu of its own."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from kirigemm.kernels.triton import Alignment
from kirigemm.model.choice import Choice, Explanation, Selections, Shapes
from kirigemm.model.tiled.menu import Menu
from kirigemm.problem import Kind, Problem


class TritonMenu:
    def __init__(self, kind: Kind, menu_for: Callable[[Alignment], Menu]) -> None:
        self._kind, self._menu_for = kind, functools.cache(menu_for)

    def best(self, problem: Problem) -> Choice:
        return self._menu(problem).best(problem)

    def ranked(self, problem: Problem) -> Iterator[Choice]:
        return self._menu(problem).ranked(problem)

    def explained(self, problem: Problem) -> Explanation:
        return self._menu(problem).explained(problem)

    def best_of_many(self, shapes: Shapes) -> Selections:
        found = Selections.empty(len(shapes))
        m, n, k, _ = shapes.T
        x, w, out = Alignment.of(m, n, k, self._kind)
        classes = np.asarray(4 * x + 2 * w + out)
        for each in np.flatnonzero(np.bincount(classes)):
            rows = np.flatnonzero(classes == each)
            menu = self._menu_for(Alignment(*(bool(each & bit) for bit in (4, 2, 1))))
            found.configs[rows], found.latencies_us[rows] = menu.best_of_many(shapes[rows])
        return found

    def _menu(self, problem: Problem) -> Menu:
        return self._menu_for(Alignment.of(problem.m, problem.n, problem.k, self._kind))
