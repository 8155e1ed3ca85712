"""Times the model's own pick, through `linear`, against cuBLAS and cuSPARSELt. Every result is checked first."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from kirigemm import __version__, cards, jit, ops, selection, sparse, steps
from kirigemm.bench import cusparselt, timing
from kirigemm.bench.results import Result
from kirigemm.bench.suite import Shape
from kirigemm.dtypes import as_dtype
from kirigemm.errors import KirigemmError, UnavailableError
from kirigemm.hardware import Gpu
from kirigemm.jit import nvrtc
from kirigemm.jit.libraries import open_first
from kirigemm.kernels.gemm import packed
from kirigemm.problem import Problem

# Multiplies by the weight copy that an index below `timing.MAX_CALLS` picks, and returns the result.
Run = Callable[[int], torch.Tensor]

_DEVICE = "cuda"
# Results have unit variance. This allows for a peer that rounds partial sums to bf16, but not for a lost step of k.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 2**-7, 2**-5


def stamp(dtype: str, with_sparse: bool) -> dict[str, str]:
    """What a measurement on the current device depends on. Raises if nothing can be measured there."""
    if not torch.cuda.is_available():
        raise UnavailableError(
            f"The benchmark needs a GPU and a CUDA build of torch; torch {torch.__version__} finds none."
        )
    versions = {"nvrtc": nvrtc.version(), "torch": str(torch.__version__), "cublas": _cublas_version()}
    if with_sparse:
        versions["cusparselt"] = "unavailable"
        with contextlib.suppress(KirigemmError):  # each shape will report why
            versions["cusparselt"] = cusparselt.version()
    return {"gpu": _gpu().title, "dtype": as_dtype(dtype).name, "kirigemm": __version__, **versions}


def measure(groups: Mapping[Shape, str], dtype: str, with_sparse: bool) -> Iterator[Result]:
    """A result for each shape, those of one weight together. A contender's failure is noted, and the rest go on."""
    _precompile([Problem(*shape, dtype, is_sparse) for shape in groups for is_sparse in {False, with_sparse}])
    contenders = [name for name in _SET_UPS if with_sparse or name not in _SPARSE]
    for n, k in dict.fromkeys(shape[1:] for shape in groups):
        weight = _Weight(n, k, dtype)
        for shape, group in groups.items():
            if shape[1:] == (n, k):
                with contextlib.ExitStack() as resources:
                    case = _Case(Result(shape, group), weight, resources)
                    _time(case.result, _checked(case, contenders))
                yield case.result


@dataclass
class _Weight:
    """A random weight in each form that a contender reads, made when first asked for."""

    n: int
    k: int
    dtype: str

    def random(self, rows: int, seed: int) -> torch.Tensor:
        generator, dtype = torch.Generator(_DEVICE).manual_seed(seed), getattr(torch, as_dtype(self.dtype).array_name)
        return torch.randn(rows, self.k, generator=generator, dtype=dtype, device=_DEVICE)

    @functools.cached_property
    def dense(self) -> list[torch.Tensor]:
        # Not the pruned weight: zeros draw less power, and would let the dense contenders run at a higher clock.
        return timing.rotation(self.random(self.n, seed=0).mul_(self.k**-0.5))

    @functools.cached_property
    def pruned(self) -> torch.Tensor:
        pruned: torch.Tensor = sparse.prune(self.dense[0])
        return pruned

    @functools.cached_property
    def compressed(self) -> list[sparse.SparseMatrix]:
        matrix = sparse.compress(self.pruned)
        return [replace(matrix, data=data) for data in timing.rotation(matrix.data)]


@dataclass
class _Case:
    """One shape's operands, which the contenders share."""

    result: Result
    weight: _Weight
    resources: contextlib.ExitStack[bool | None]

    @functools.cached_property
    def x(self) -> torch.Tensor:
        return self.weight.random(self.result.shape[0], seed=1)

    def poisoned_output(self) -> torch.Tensor:
        return self.x.new_full(self.result.shape[:2], float("nan"))


def _ours(name: str, case: _Case) -> Run:
    choice = selection.select(Problem(*case.result.shape, case.weight.dtype, name in _SPARSE), _gpu())
    case.result.predicted_us[name], case.result.configs[name] = choice.latency_us, str(choice.config)
    weights = case.weight.compressed if name in _SPARSE else case.weight.dense
    x, out = case.x, case.poisoned_output()
    return lambda index: ops.linear(x, weights[index % len(weights)], out=out)


def _cublas(case: _Case) -> Run:
    x, weights, out = case.x, [weight.T for weight in case.weight.dense], case.poisoned_output()
    return lambda index: torch.mm(x, weights[index % len(weights)], out=out)


def _cusparselt(case: _Case) -> Run:
    x, pruned = cusparselt.pad_tokens(case.x), case.weight.pruned
    plan = case.resources.enter_context(cusparselt.Plan(pruned, len(x)))
    plan.search(x, pruned)
    case.result.configs["cusparselt"] = str(plan)
    weights = timing.rotation(plan.compress(pruned))
    return lambda index: plan(x, weights[index % len(weights)])


_SET_UPS: dict[str, Callable[[_Case], Run]] = {
    "dense": functools.partial(_ours, "dense"),
    "cublas": _cublas,
    "sparse": functools.partial(_ours, "sparse"),
    "cusparselt": _cusparselt,
}
_SPARSE = ("sparse", "cusparselt")


def _checked(case: _Case, contenders: Sequence[str]) -> dict[str, Run]:
    """The contenders that could be set up and gave the right product."""

    @functools.lru_cache(maxsize=1)
    def expected(is_sparse: bool) -> torch.Tensor:
        return case.x.float() @ (case.weight.pruned if is_sparse else case.weight.dense[0]).float().T

    runs = {}
    for name in contenders:
        with _noting_failure(case.result, name):
            run = _SET_UPS[name](case)
            product = run(timing.MAX_CALLS - 1)[: len(case.x)].float()
            right = torch.isclose(product, expected(name in _SPARSE), rtol=_RELATIVE_ERROR, atol=_ABSOLUTE_ERROR)
            if wrong := right.numel() - int(right.count_nonzero()):
                raise ArithmeticError(f"{wrong:,} of {right.numel():,} elements differ from the fp32 product")
            runs[name] = run
    return runs


def _time(result: Result, runs: Mapping[str, Run]) -> None:
    def compare(names: Sequence[str]) -> dict[str, float]:
        expected_us = result.predicted_us.get("dense", 100.0)  # it only sets the length of a turn
        return timing.compare({name: runs[name] for name in names}, timing.MAX_CALLS, expected_us) if names else {}

    with contextlib.suppress(Exception):
        result.times_us = compare(list(runs))
        return
    # Only times taken in turns compare, so the culprit is found and the others run together again.
    for name in runs:
        with _noting_failure(result, name):
            compare([name])
    survivors = [name for name in runs if name not in result.failures]
    with _noting_failure(result, *survivors):
        result.times_us = compare(survivors)


@contextlib.contextmanager
def _noting_failure(result: Result, *names: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a peer may raise anything
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        result.failures |= dict.fromkeys(names, reason)


def _precompile(problems: Sequence[Problem]) -> None:
    """Fills the disk cache on every core. A kernel that fails here fails again, and is reported, when it is called."""
    with contextlib.suppress(KirigemmError):
        gpu = _gpu()
        jit.compile_all(
            {source for problem in problems for source in steps.build(packed(problem), gpu).sources}, gpu.arch
        )


def _gpu() -> Gpu:
    return cards.present_gpu(torch.cuda.current_device())


def _cublas_version() -> str:
    library = open_first({"libcublas.so.13": "nvidia/cu13/lib", "libcublas.so.12": "nvidia/cublas/lib"})
    parts = [ctypes.c_int() for _ in ("major", "minor", "patch")]
    if library is None or any(library.cublasGetProperty(index, ctypes.byref(part)) for index, part in enumerate(parts)):
        return "unknown"
    return ".".join(str(part.value) for part in parts)
