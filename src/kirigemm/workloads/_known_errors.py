"""These say how far the model's times have been from measured ones. Tests hold each figure to its source."""

from typing import NamedTuple

from kirigemm import dtypes, hardware
from kirigemm.problem import Problem
from kirigemm.workloads._precision import FORMATS


class KnownError(NamedTuple):
    median: float  # of |predicted / measured - 1| for one GEMM, on shapes that no fit has seen
    against: str


_DENSE = "these kernels' timings in bf16"
_SPARSE = "these kernels' timings in 2:4 bf16"
_OTHER = "their timings in other types, layouts and batches"

# Of kirigemm's own kernels, by card, family and `_group`.
KNOWN_ERRORS: dict[tuple[str, str | None, str], KnownError] = {
    ("h200", "hopper", "dense"): KnownError(0.044, _DENSE),
    ("h200", "hopper", "2:4"): KnownError(0.056, _SPARSE),
    ("h200", "hopper", "other"): KnownError(0.051, _OTHER),
}
# Of a good library, by card and `_format`, as benchmarks/forecast.py measures them.
LIBRARY_ERRORS: dict[tuple[str, str], float] = {
    ("a100", "bf16"): 0.07,
    ("l40s", "bf16"): 0.09,
    ("h100-sxm", "bf16"): 0.07,
    ("mi300x", "fp8_block"): 0.06,
    ("mi355x", "bf16"): 0.05,
    ("b200", "bf16"): 0.08,
    ("b200", "fp8"): 0.09,
    ("b200", "fp8_block"): 0.38,
    ("b200", "nvfp4"): 0.14,
    ("h200", "bf16"): 0.07,
    ("h200", "fp8"): 0.15,
    ("h200", "fp8_block"): 0.16,
    ("h200", "bf16 experts"): 0.15,
    ("h200", "fp8_block experts"): 0.15,
    ("h200", "mxfp4 experts"): 0.7,
}


def own_error(gpu: hardware.Gpu, family: str | None, problem: Problem) -> KnownError | None:
    """Gives None where nothing like it has been measured, as on any card but a built-in one that is unchanged."""
    found = KNOWN_ERRORS.get((gpu.name, family, _group(problem)))
    return found if found and gpu is hardware.profile(gpu.name) else None


def library_error(gpu: hardware.Gpu, problem: Problem) -> KnownError | None:
    """Gives None where `own_error` would."""
    format = _format(problem)
    median = LIBRARY_ERRORS.get((gpu.name, format))
    return KnownError(median, f"public timings of {format}") if median and gpu is hardware.profile(gpu.name) else None


def _format(problem: Problem) -> str:
    """Names a product as `--dtype` would, with "" for one unlike any in the public timings."""
    kind = problem.kind
    if kind.sparse or kind.layout != "nt" or problem.batch > 1:
        return ""
    x, w = ("fp8" if each.name.startswith("e4m3") else each.name.replace("fp16", "bf16") for each in (kind.x, kind.w))
    formats = (
        name
        for name, each in FORMATS.items()
        if (each.x or "bf16", each.w, each.scale_block) == (x, w, kind.scale_block)
    )
    return next(formats, x if x == w and not kind.scale_block else "") + " experts" * kind.grouped


def _group(problem: Problem) -> str:
    kind = problem.kind
    if kind.scale or kind.grouped:
        return "quantised or grouped"
    is_plain = kind.x in (dtypes.BF16, dtypes.FP16) and kind.out is kind.x and kind.layout == "nt"
    if not is_plain or problem.batch > 1 or problem.n % 8:
        return "other"
    return "2:4" if kind.sparse else "dense"
