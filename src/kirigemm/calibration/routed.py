"""A routed problem is a grouped one together with how a sweep runs it, which a `Problem` does not say."""

from dataclasses import dataclass

from kirigemm.activation import Activation
from kirigemm.hardware import Gpu
from kirigemm.kernels.epilogue import fusion_of
from kirigemm.kernels.gemm import Epilogue, Gate, Gemm, Groups, packed
from kirigemm.model import selection
from kirigemm.model.menu import Menu
from kirigemm.problem import Limits, Problem


@dataclass(frozen=True, init=False)
class RoutedProblem(Problem):
    """Describes one of an expert layer's products: the first gathers rows and may gate, and the second does neither."""

    top_k: int  # the distinct groups that each token's rows go to
    gathers: bool
    gated: bool
    skewed: bool  # a tenth of the groups get half of the rows

    def __init__(self, problem: Problem, top_k: int, gathers: bool, gated: bool, skewed: bool) -> None:
        self._fill((problem.m, problem.n, problem.k, 1), problem.kind, problem.groups)
        vars(self).update(top_k=top_k, gathers=gathers, gated=gated, skewed=skewed)

    def __reduce__(self) -> tuple[object, ...]:
        problem = Problem._of(self.kind, (self.m, self.n, self.k, 1), self.groups)
        return RoutedProblem, (problem, self.top_k, self.gathers, self.gated, self.skewed)

    def __str__(self) -> str:
        return super().__str__() + "".join(
            f", {word}" for word in ("gathers", "gated", "skewed") if getattr(self, word)
        )


def gemm_of(problem: Problem) -> Gemm:
    """Describes the product that a sweep times for any problem."""
    if not isinstance(problem, RoutedProblem):
        return packed(problem)
    groups = Groups(ends_are_older=not problem.gathers, clears_rest=False, gathers=problem.gathers)
    return packed(problem, _epilogue(problem))._replace(groups=groups)


def menu_of(problem: Problem, gpu: Gpu, family: str = "hopper") -> Menu:
    """Gives the family's kernels for that product. Those of a quantised weight read it as it is stored."""
    limits = Limits(gathers=isinstance(problem, RoutedProblem) and problem.gathers)
    stored, *_ = selection.selector_for(problem.kind, gpu, family, limits, fusion_of(_epilogue(problem))).routes
    return stored.at(problem)


def _epilogue(problem: Problem) -> Epilogue:
    is_gated = isinstance(problem, RoutedProblem) and problem.gated
    return Epilogue(activation=Activation("silu"), gate=Gate()) if is_gated else Epilogue()
