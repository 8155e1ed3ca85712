"""Prices every candidate on a shape at once."""

import functools

import numpy as np

from kirigemm.hardware import Gpu
from kirigemm.kernels.hopper.candidates import Column, column

RESOURCES = ("tensor cores", "shared memory", "L2", "DRAM")


class Model:
    def __init__(self, gpu: Gpu, sparse: bool) -> None:
        self.gpu = gpu
        self.weight_bytes = 1.125 if sparse else 2.0
        self.unit = np.stack([column(sparse, lambda c: c.unit_m), column(sparse, lambda c: c.unit_n)])
        self.step_k = column(sparse, lambda c: c.step_k * c.split_k)
        self.capacity = column(sparse, lambda c: max(gpu.cluster_capacity[c.cluster - 1], 1))
        self.tensor_us = column(sparse, lambda c: c.tile_m * c.tile_n * c.step_k / (4096 if sparse else 2048) / 1600)
        self.smem_us = column(sparse, lambda c: c.tile.stage_bytes / 64 / 1600)
        self.fixed_us = column(sparse, lambda c: 2 + (c.split_k > 1) * (1 + c.tile_m * c.tile_n / 16000))

    def terms_us(self, m: int, n: int, k: int) -> Column:
        units_m, units_n = np.ceil(np.array([[m], [n]]) / self.unit)
        steps = np.ceil(units_m * units_n / self.capacity) * np.ceil(k / self.step_k)
        l2 = (units_n * (2.0 * m * k) + units_m * (self.weight_bytes * n * k)) / 8e6
        dram = np.full_like(l2, (self.weight_bytes * n * k + 2.0 * m * (k + n)) / self.gpu.dram_gb_per_s / 1e3)
        return np.stack([steps * self.tensor_us, steps * self.smem_us, l2, dram])

    def latencies_us(self, m: int, n: int, k: int) -> Column:
        total: Column = (self.terms_us(m, n, k) ** 8).sum(axis=0) ** 0.125 + self.fixed_us
        return total


@functools.cache
def model(gpu: Gpu, sparse: bool) -> Model:
    return Model(gpu, sparse)
