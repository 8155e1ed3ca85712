"""From a GEMM as a file gives it to the problem that it is on a card."""

import dataclasses

from kirigemm import dtypes
from kirigemm.dtypes import as_dtype
from kirigemm.errors import InputError, UnsupportedError
from kirigemm.hardware import Gpu
from kirigemm.kernels.triton.menu import is_native
from kirigemm.problem import MAX_SIZE, Problem
from kirigemm.workloads._workload import Gemm, Workload

_WITHOUT_FNUZ = {dtypes.E4M3_FNUZ.name: dtypes.E4M3.name, dtypes.E5M2_FNUZ.name: dtypes.E5M2.name}


def typed(workload: Workload, dtype: object) -> Workload:
    """With `dtype` for every operand or, failing that, bf16 where the file gives none."""
    forced = None if dtype is None else type_name(dtype)
    counts: dict[Gemm, int] = {}
    names: dict[Gemm, tuple[str, ...]] = {}
    for gemm, count in workload.counts.items():
        if forced:
            key = gemm._replace(dtype=forced, w_dtype=forced, out_dtype=None, scale_block=0)
        else:
            key = gemm._replace(dtype=gemm.dtype or "bf16", w_dtype=gemm.w_dtype or gemm.dtype or "bf16")
        counts[key] = counts.get(key, 0) + count
        names[key] = tuple(dict.fromkeys(names.get(key, ()) + workload.names.get(gemm, ())))
    notes = workload.notes
    if forced:
        notes += (f"Every GEMM is taken as {forced}, whatever the file says.",)
    elif any(gemm.dtype is None for gemm in workload.counts):
        notes += ("Where the file gives no element type, bf16 is assumed.",)
    return dataclasses.replace(workload, counts=counts, names=names, notes=notes)


def type_name(dtype: object) -> str:
    """Checked. "fp8" stays as it is, since its encoding depends on the card."""
    return "fp8" if str(dtype).lower() == "fp8" else as_dtype(dtype, dtypes.ALL).name


def problem_of(gemm: Gemm, gpu: Gpu, *, sparse: bool = False, fast_accumulate: bool = False) -> Problem:
    """Of a GEMM that `typed` has seen. An UnsupportedError says briefly why there is none."""
    if gemm.flops == 0:
        raise UnsupportedError("The product is empty.")
    if max(*gemm[:4], gemm.scale_block) > MAX_SIZE:
        raise UnsupportedError(f"A size is past the limit of {MAX_SIZE:,}.")
    x, w, out = (_on_card(name, gpu) for name in (gemm.dtype, gemm.w_dtype, gemm.out_dtype))
    layout = "tn"[gemm.x_layout == "mk"] + "nt"[gemm.w_layout == "nk"]
    try:
        return Problem(
            *(gemm.m, gemm.n, gemm.k, x, sparse),
            batch=gemm.batch,
            w_dtype=w,
            out_dtype=out,
            layout=layout,
            fast_accumulate=fast_accumulate,
            scale_block=gemm.scale_block,
        )
    except InputError:
        into = f" into {out}" * (out is not None)
        raise UnsupportedError(f"The model knows no product of {x} by {w}{into}; --dtype replaces the types.") from None


def _on_card(name: str | None, gpu: Gpu) -> str | None:
    """A workload that moves to another vendor takes up that one's encoding of FP8."""
    if name == "fp8":
        return (dtypes.E4M3_FNUZ if is_native(dtypes.E4M3_FNUZ, gpu) else dtypes.E4M3).name
    return _WITHOUT_FNUZ.get(name, name) if name and gpu.vendor == "nvidia" else name
