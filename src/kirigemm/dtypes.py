"""Element types, under one spelling each."""

from dataclasses import dataclass

import numpy as np

from kirigemm.errors import UnsupportedError


@dataclass(frozen=True)
class DType:
    name: str
    array_name: str  # what NumPy, ml_dtypes, CuPy and torch call it
    ptx_name: str
    size_bytes: int

    @property
    def numpy(self) -> np.dtype:
        import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16"; selection does without it)

        return np.dtype(self.array_name)


BF16 = DType("bf16", "bfloat16", "bf16", 2)
FP16 = DType("fp16", "float16", "f16", 2)
DTYPES = (BF16, FP16)

_BY_SPELLING = {spelling: dtype for dtype in DTYPES for spelling in (dtype.name, dtype.array_name, dtype.ptx_name)}
_BY_SPELLING["half"] = FP16


def as_dtype(dtype: object) -> DType:
    """Reads a name such as "bf16", or a NumPy, CuPy or torch type."""
    if isinstance(dtype, DType):
        return dtype
    spelling = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).lower().removeprefix("torch.")
    if spelling not in _BY_SPELLING:
        names = " and ".join(known.name for known in DTYPES)
        raise UnsupportedError(f"The element type {spelling!r} is not supported: kirigemm runs {names}.")
    return _BY_SPELLING[spelling]
