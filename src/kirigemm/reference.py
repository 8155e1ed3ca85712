"""The plain product that host arrays take: widened to fp32, summed in fp32, and rounded once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_BAND_ELEMENTS = 1 << 22  # bounds each fp32 temporary, unless a single row is longer


def linear(x: NDArray[Any], w: NDArray[Any]) -> NDArray[Any]:
    """`x[m, k] @ w[n, k].T`, in the type of `x`."""
    (m, k), n = x.shape, len(w)
    y = np.empty((m, n), x.dtype)
    if y.size == 0:
        return y
    band = max(1, _BAND_ELEMENTS // max(k, 2048))
    with np.errstate(all="ignore"):  # as on the GPU, infinities and NaN are results
        for column in range(0, n, band):
            weights = w[column : column + band].astype(np.float32)
            for row in range(0, m, band):
                y[row : row + band, column : column + band] = x[row : row + band].astype(np.float32) @ weights.T
    return y
