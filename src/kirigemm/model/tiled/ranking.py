"""Many kernels on one card, priced and put in order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kirigemm.errors import UnsupportedError
from kirigemm.hardware import Gpu
from kirigemm.kernels.tiled import Tiled
from kirigemm.model.tiled.counts import rejection
from kirigemm.model.tiled.latency import Prices, prices
from kirigemm.model.tiled.rates import Array, Rates, Table, rates
from kirigemm.problem import Kind

_PRICES_AT_ONCE = 2**13  # so that the arrays stay in the CPU's cache


class Model:
    """Kernels for one kind of product on one card. A size of 0 is priced as 1."""

    def __init__(self, gpu: Gpu, kind: Kind, kernels: Sequence[Tiled]) -> None:
        gpu.peak_flops(kind)  # refuses a type that the card lacks
        self.gpu, self.kind, self.kernels = gpu, kind, kernels
        self.rejections = [rejection(kernel, kind, gpu) for kernel in kernels]
        # Sorted by their fields, so that a tie does not depend on the order in which they came.
        legal = sorted((index for index, why in enumerate(self.rejections) if not why), key=kernels.__getitem__)
        self._legal = np.array(legal, np.intp)
        table = Table([kernels[index] for index in legal], kind, gpu)
        self._rates = (
            Rates(*np.array(rates(table, kind, gpu), float)) if legal else Rates(*np.ones((len(Rates._fields), 0)))
        )

    def prices(self, m: int, n: int, k: int, batch: int = 1, active_sms: int | None = None) -> Prices:
        """One value for each kernel, which is infinite where it is rejected."""
        r = (
            self._rates
            if active_sms is None
            else self._rates._replace(max_sms=np.minimum(self._rates.max_sms, max(active_sms, 1)))
        )
        terms = np.full((len(Prices._fields), len(self.kernels)), np.inf)
        terms[:, self._legal] = prices(r, self.kind, self.gpu, *np.maximum(np.array([m, n, k, batch], float), 1))
        return Prices(*terms)

    def latency_us(self, m: int, n: int, k: int, batch: int = 1) -> Array:
        return self.prices(m, n, k, batch).latency_us

    def order(self, m: int, n: int, k: int, batch: int = 1) -> list[int]:
        """The indices of the kernels that can launch, best first."""
        return self.by_time(self.latency_us(m, n, k, batch))

    def by_time(self, latencies_us: Array) -> list[int]:
        order: list[int] = self._legal[latencies_us[self._legal].argsort(kind="stable")].tolist()
        return order

    def best_of_many(self, shapes: NDArray[np.integer]) -> tuple[NDArray[np.intp], Array]:
        """For each row of m, n, k and batch: the index of the best kernel, and its time."""
        if not len(self._legal):
            raise UnsupportedError(f"No config can launch on {self.gpu.title}.")
        indices, latencies_us = np.empty(len(shapes), np.intp), np.empty(len(shapes))
        count = max(_PRICES_AT_ONCE // len(self._legal), 1)
        for start in range(0, len(shapes), count):
            part = slice(start, start + count)
            priced_us = prices(self._rates, self.kind, self.gpu, *np.maximum(shapes[part].T[..., None], 1.0)).latency_us
            best = priced_us.argmin(axis=1)
            indices[part], latencies_us[part] = self._legal[best], priced_us[np.arange(len(best)), best]
        return indices, latencies_us
