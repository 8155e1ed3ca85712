"""`select`, `rank` and `explain`: the model's answers, for a named GPU or the one present."""

import dataclasses
import itertools

from kirigemm.cards import resolve
from kirigemm.errors import InputError, InputTypeError
from kirigemm.hardware import Gpu
from kirigemm.model import hopper
from kirigemm.model.choice import Choice, Explanation
from kirigemm.problem import Limits, Problem, _flag

_MAX_REMEMBERED = 8192

_remembered: dict[tuple[object, ...], Choice] = {}


def select(
    problem: Problem,
    gpu: str | Gpu | None = None,
    *,
    family: str | None = None,
    sm_budget: int | None = None,
    batch_invariant: bool = False,
) -> Choice:
    """The config that the model expects to be fastest. With no `gpu`, for the current device."""
    if gpu is None:
        gpu = resolve(None)
    try:
        choice = _remembered.get((problem._key, gpu, family, sm_budget, batch_invariant))
    except (AttributeError, TypeError):
        choice = None  # the checks below say what is wrong
    if choice is None:
        choice = hopper.best(_checked(problem), resolve(gpu), limits(sm_budget, batch_invariant))
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[problem._key, gpu, family, sm_budget, batch_invariant] = choice
    return choice


def limits(sm_budget: int | None, batch_invariant: bool) -> Limits:
    """The caller's limits, checked."""
    return Limits(None if sm_budget is None else _count("sm_budget", sm_budget), _flag("batch_invariant", batch_invariant))


def _count(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputTypeError(f"{name} must be an integer or None, not {value!r}.")
    if value < 1:
        raise InputError(f"{name} must be at least 1, not {value}.")
    return int(value)


def rank(problem: Problem, gpu: str | Gpu | None = None, top: int | None = 5) -> list[Choice]:
    """The best `top` choices, best first. `top=None` gives every one that is not rejected."""
    if top is not None:
        if isinstance(top, bool) or not hasattr(top, "__index__"):
            raise InputTypeError(f"top must be an integer or None, not {top!r}.")
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}.")
    choices = hopper.ranked(_checked(problem), resolve(gpu), Limits())
    return list(itertools.islice(choices, None if top is None else min(int(top), 2**31)))


def explain(problem: Problem, gpu: str | Gpu | None = None) -> Explanation:
    """The choice with its time terms, the runners-up, and why other candidates were rejected."""
    explanation = hopper.explained(_checked(problem), resolve(gpu), Limits())
    if not problem.sparse:
        return explanation
    dense = select(dataclasses.replace(problem, sparse=False), gpu)
    return dataclasses.replace(explanation, gain_over_dense=dense.latency_us / explanation.choice.latency_us)


def _checked(problem: Problem) -> Problem:
    if not isinstance(problem, Problem):
        raise InputTypeError(f"The problem must be a kirigemm.Problem, not {type(problem).__name__}.")
    return problem
