"""Fits the model's constants to timings, by least squares in the logarithm of time."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy.optimize import least_squares

from kirigemm.calibration.samples import Sample
from kirigemm.errors import InputError
from kirigemm.model import pricing
from kirigemm.model.menu import Menu
from kirigemm.model.pricing import Shape, Vector

Constants = dict[str, float]

_CONTENDERS = 12  # of a problem's configs, the fastest so many count, and those that are predicted to be
_OTHERS = 8  # and so many more, evenly spaced in speed
_POWER = 5  # a config counts by its share of the best speed, raised to this
_OUTLIER = 0.1  # larger errors count less than their squares
_TEMPERATURE = 0.012  # predictions whose ratio is this near to 1 are about equally likely to be picked
_LEVEL_WEIGHT = 0.35
_REGRET_WEIGHT = 1.0
_NUDGE = 1e-4
_SET = ("gpcs", "load_bytes_per_cycle")  # from the hardware; they would only trade against others
_AT_MOST_ONE = ("clock_share", "padding_store_share", "prefetch_share", "thread_issue_share")


class Objective:
    """Judges predictions as a selector uses them.

    The order among each problem's fast configs comes first, then the pick's time and the speed it is expected to lose.
    """

    def __init__(self, samples: Sequence[Sample]) -> None:
        if not samples:
            raise InputError("There are no timings to fit to.")
        by_menu: dict[Menu, list[Sample]] = {}
        for sample in samples:
            by_menu.setdefault(sample.menu, []).append(_thinned(sample))
        self._batches = [
            (
                menu,
                np.concatenate([sample.kernels for sample in alike]),
                np.array([Shape.of(sample.problem) for sample in alike for _ in sample.kernels], float),
            )
            for menu, alike in by_menu.items()
        ]
        times_us = [sample.times_us for alike in by_menu.values() for sample in alike]
        counts = [len(times) for times in times_us]
        self._firsts, self._owner = np.cumsum([0, *counts[:-1]]), np.repeat(np.arange(len(counts)), counts)
        self._measured = np.log(np.concatenate(times_us))
        self._quality = np.concatenate([times.min() / times for times in times_us])
        self._weight = self._shares(self._quality**_POWER)
        self._root_weight = np.sqrt(self._weight)

    def __call__(self, constants: Mapping[str, float]) -> Vector:
        """Gives the residuals, with the constants of every sample's card changed."""
        cards = {gpu: pricing.card(gpu, constants) for gpu in {menu.gpu for menu, _, _ in self._batches}}
        predicted, start = np.empty(len(self._measured)), 0
        for menu, kernels, shapes in self._batches:
            menu.native.latencies_us(cards[menu.gpu], kernels, shapes, predicted[start : start + len(kernels)])
            start += len(kernels)
        predicted = np.log(predicted)
        error = predicted - self._measured
        order = softened(error - self._sums(self._weight * error)[self._owner]) * self._root_weight
        least = np.minimum.reduceat(predicted, self._firsts)[self._owner]
        chance = self._shares(np.exp(np.maximum((least - predicted) / _TEMPERATURE, -50)))
        regret = np.sqrt(self._sums(chance * (1 - self._quality)) + 0.003)  # kept off sqrt's cusp
        return np.concatenate([order, _LEVEL_WEIGHT * self._sums(chance * error), _REGRET_WEIGHT * regret])

    def _sums(self, values: Vector) -> Vector:
        return np.add.reduceat(values, self._firsts)

    def _shares(self, values: Vector) -> Vector:
        return values / self._sums(values)[self._owner]


def softened(errors: Vector) -> Vector:
    softer: Vector = errors / np.sqrt(np.sqrt(1 + np.square(errors / _OUTLIER)))
    return softer


def _thinned(sample: Sample) -> Sample:
    by_speed, by_prediction = sample.times_us.argsort(), sample.predicted_us().argsort()
    others = by_speed[:: len(by_speed) // _OTHERS + 1]
    kept = np.unique(np.concatenate([by_speed[:_CONTENDERS], by_prediction[:_CONTENDERS], others]))
    return sample._replace(kernels=sample.kernels[kept], times_us=sample.times_us[kept])


def fit(
    residuals: Callable[[Constants], Vector], start: Mapping[str, float], rounds: int = 25, prior_weight: float = 0.05
) -> Constants:
    """Refits the constants in `start`. A weak prior holds those that the timings leave free, and a 0 stays 0."""
    names = [name for name, value in start.items() if value and name not in _SET]
    values = np.array([start[name] for name in names])

    def constants(logs: Vector) -> Constants:
        return dict(zip(names, (values * np.exp(logs)).tolist(), strict=True))

    def with_prior(logs: Vector) -> Vector:
        return np.concatenate([residuals(constants(logs)), prior_weight * logs])

    def jacobian(logs: Vector) -> Vector:
        here = with_prior(logs)
        return np.array([(with_prior(logs + nudge) - here) / _NUDGE for nudge in _NUDGE * np.eye(len(names))]).T

    ceilings = np.where([name in _AT_MOST_ONE for name in names], np.log(np.maximum(1 / values, 1 + _NUDGE)), np.inf)
    solution = least_squares(
        with_prior, np.zeros(len(names)), jacobian, (-np.inf, ceilings), max_nfev=rounds, ftol=1e-4
    )
    return {**start, **{name: float(f"{value:.4g}") for name, value in constants(solution.x).items()}}
