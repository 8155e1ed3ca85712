"""Times a kernel family on a card in this machine, and refits the model's constants to it."""

import dataclasses
import datetime
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kirigemm import jit
from kirigemm.arithmetic import round_up
from kirigemm.calibration import samples, suite
from kirigemm.errors import KirigemmError
from kirigemm.hardware import Gpu
from kirigemm.kernels import families
from kirigemm.kernels.gemm import packed
from kirigemm.lowering import steps
from kirigemm.model import selection
from kirigemm.model.pricing import Vector
from kirigemm.problem import Problem

Times = dict[Problem, dict[Any, float]]  # microseconds, by config
Progress = Callable[[str, float], object]  # is told the stage, and the share of it that is done

LEAST_PROBLEMS = 24
_PROBLEMS_PER_SECOND = 2.5  # at most, since the fit takes longer with each
_LONGEST_US = 600  # by the roofline, which also bounds the operands' memory
_MOST_BYTES = 2**29
_TIMING_SHARE = 0.75  # of the time allowed; the rest is the fit's
_HELD_OUT_EVERY = 3
_ROUNDS = 10
_LEVEL = ("launch_us", "dram_share", "clock_share")  # are fitted once more, to the times and not to their order
_ERROR_WEIGHT = 0.2  # a wrong prediction matters less than a slow pick


class HeldOutScore(NamedTuple):
    """Holds the model's score on the problems held out of the fit."""

    quality: float  # the pick's share of the best timed speed, on average
    error: float  # of the pick's predicted time, at the median

    @property
    def loss(self) -> float:
        return 1 - self.quality + _ERROR_WEIGHT * self.error


class Calibration(NamedTuple):
    gpu: Gpu
    family: str
    problems: int
    timings: int
    before: HeldOutScore
    after: HeldOutScore  # of the refitted constants, whether or not `gpu` has them

    @property
    def improved(self) -> bool:
        return self.after.loss < self.before.loss


def calibrate(gpu: Gpu, device: int, family: str, seconds: float, progress: Progress) -> Calibration:
    """Starts from `gpu`, and keeps its constants unless others do better on problems that the fit did not see."""
    deadline = time.monotonic() + _TIMING_SHARE * seconds
    most = max(int(_PROBLEMS_PER_SECOND * seconds), LEAST_PROBLEMS)
    problems = list(itertools.islice(_problems(gpu, family), most))
    _compile(problems, gpu, family, progress)

    times: Times = {}
    start = time.monotonic()
    for problem in problems:
        times[problem] = _time(problem, gpu, family, device)
        spent = (time.monotonic() - start) / max(deadline - start, 1e-9)
        done = min(max(spent, len(times) / len(problems)), len(times) / LEAST_PROBLEMS, 1)
        progress("Timing", done)
        if done == 1:
            break
    if not all(0 < us < math.inf for by_config in times.values() for us in by_config.values()):
        raise KirigemmError("The card's timer gave a time that is not positive, so nothing was fitted.")

    progress("Fitting", 0)
    held_out = dict(list(times.items())[::_HELD_OUT_EVERY])
    fitted = _fit({problem: times[problem] for problem in times if problem not in held_out}, gpu, family)
    count = sum(map(len, times.values()))
    result = Calibration(gpu, family, len(times), count, *(_score(held_out, each, family) for each in (gpu, fitted)))
    progress("Fitting", 1)

    origin = f"{'fitted to' if result.improved else 'kept, since no fit did better on'} {count:,} timings"
    origins = {"constants": f"{origin} of this card, {datetime.date.today()}"}
    chosen = fitted if result.improved else gpu
    return result._replace(gpu=dataclasses.replace(chosen, evidence="calibrated", origins={**gpu.origins, **origins}))


def _problems(gpu: Gpu, family: str) -> Iterator[Problem]:
    """Draws bf16 problems with k in whole steps so that each config needs one kernel. On Hopper some are 2:4."""
    shapes = ((m, round_up(n, 64), round_up(k, 256)) for m, n, k in suite.random_shapes(seed=2))
    seen: set[tuple[int, int]] = set()
    for m, n, k in shapes:
        problem = Problem(m, n, k, sparse=family == "hopper" and len(seen) % 4 == 3)
        if (
            (n, k) not in seen
            and gpu.roofline_us(problem) <= _LONGEST_US
            and 2 * (m * k + n * k + m * n) <= _MOST_BYTES
        ):
            seen.add((n, k))
            yield problem


def _compile(problems: Sequence[Problem], gpu: Gpu, family: str, progress: Progress) -> None:
    """Compiles the kernels of the first few problems, which are all of them or nearly."""
    sources = {
        source
        for problem in problems[:LEAST_PROBLEMS]
        for choice in selection.rank(problem, gpu, top=None, family=family)
        for source in steps.build(packed(problem), gpu, choice.config).sources
    }
    jit.compile_all(sources, gpu.arch, lambda done, total: progress("Compiling", done / total if total else 1))


def _time(problem: Problem, gpu: Gpu, family: str, device: int) -> dict[Any, float]:
    import torch

    from kirigemm.calibration import screening, sweep

    with torch.cuda.device(device):
        if family == "hopper":
            return sweep.time_configs(problem, device)
        configs = [choice.config for choice in selection.rank(problem, gpu, top=None, family=family)]
        return screening.time_configs(problem, configs, gpu, device)


def _fit(times: Times, gpu: Gpu, family: str) -> Gpu:
    """The families share their rates, so a fit to another family must keep what the card's own is predicted to take."""
    from kirigemm.calibration import fit  # which needs SciPy

    timed = samples.of_family(times, gpu, family)
    if (own := families.running(next(iter(times)).kind, gpu)) != family:
        kept = {problem: {c.config: c.latency_us for c in selection.rank(problem, gpu, None)} for problem in times}
        timed += samples.of_family(kept, gpu, own)
    ordered = fit.fit(fit.Objective(timed), gpu.constants, _ROUNDS)

    def errors(level: dict[str, float]) -> Vector:
        ratios = (each.predicted_us(ordered | level) / each.times_us for each in timed)
        return fit.softened(np.log(np.concatenate(list(ratios))))

    return dataclasses.replace(gpu, constants=ordered | fit.fit(errors, {name: ordered[name] for name in _LEVEL}))


def _score(times: Times, gpu: Gpu, family: str) -> HeldOutScore:
    quality = samples.quality(samples.of_family(times, gpu, family))
    return HeldOutScore(quality.mean, quality.median_error)
