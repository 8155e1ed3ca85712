"""Many kernels on one card, priced and put in order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kirigemm.hardware import Gpu
from kirigemm.kernels.tiled import Tiled
from kirigemm.model.choice import Shapes
from kirigemm.model.tiled.counts import rejection
from kirigemm.model.tiled.latency import Prices
from kirigemm.model.tiled.rates import Array, Rates, Table, rates
from kirigemm.problem import Kind

_PRICES_AT_ONCE = 12_800  # more would leave the CPU's cache, and fewer would spend longer in calls


class Model:
    """Kernels for one kind of product on one card. A size of 0 is priced as 1.

    It works in single precision, which is twice as quick, but for the shapes whose times overflow there.
    """

    def __init__(self, gpu: Gpu, kind: Kind, kernels: Sequence[Tiled]) -> None:
        gpu.peak_flops(kind)  # refuses a type that the card lacks
        self.gpu, self.kind, self.kernels = gpu, kind, kernels
        self.rejections = [rejection(kernel, kind, gpu) for kernel in kernels]
        # In the order of their fields, so that a tie does not depend on the order in which they came.
        legal = sorted((index for index, why in enumerate(self.rejections) if not why), key=kernels.__getitem__)
        self.legal = np.array(legal, np.intp)
        table = np.array(rates(Table([kernels[index] for index in legal], kind, gpu), kind, gpu), float)
        self._single, self._double = Rates(*table.astype(np.float32)), Rates(*table)

    def prices(self, m: int, n: int, k: int, batch: int = 1) -> Prices:
        """One value for each of `legal`."""
        sizes = (m or 1, n or 1, k or 1, batch or 1)
        with np.errstate(over="ignore", invalid="ignore"):
            prices = Prices(self._single, self.kind, self.gpu, *sizes)
        return prices if np.isfinite(prices.latency_us).all() else Prices(self._double, self.kind, self.gpu, *sizes)

    def latency_us(self, m: int, n: int, k: int, batch: int = 1) -> Array:
        """One value for each kernel, which is infinite where it is rejected."""
        latencies_us = np.full(len(self.kernels), np.inf)
        latencies_us[self.legal] = self.prices(m, n, k, batch).latency_us
        return latencies_us

    def order(self, m: int, n: int, k: int, batch: int = 1) -> list[int]:
        """The indices of the kernels that can launch, best first."""
        order: list[int] = self.legal[self.prices(m, n, k, batch).latency_us.argsort(kind="stable")].tolist()
        return order

    def best_of_many(self, shapes: Shapes) -> tuple[NDArray[np.intp], Array]:
        """For each shape, the index of the best kernel and its time. There must be one that can launch."""
        with np.errstate(over="ignore", invalid="ignore"):
            places, latencies_us, overflows = self._best_of_many(self._single, shapes)
        places[overflows], latencies_us[overflows], _ = self._best_of_many(self._double, shapes[overflows])
        return self.legal[places], latencies_us

    def _best_of_many(self, rated: Rates, shapes: Shapes) -> tuple[NDArray[np.intp], Array, NDArray[np.bool_]]:
        places, latencies_us, overflows = (np.empty(len(shapes), dtype) for dtype in (np.intp, float, bool))
        count = max(_PRICES_AT_ONCE // len(self.legal), 1)
        for start in range(0, len(shapes), count):
            part = slice(start, start + count)
            priced_us = Prices(rated, self.kind, self.gpu, *np.maximum(shapes[part].T[..., None], 1)).latency_us
            places[part] = priced_us.argmin(axis=1)
            latencies_us[part] = priced_us[np.arange(len(priced_us)), places[part]]
            overflows[part] = False if priced_us.max() < np.inf else ~np.isfinite(priced_us).all(axis=1)
        return places, latencies_us, overflows
