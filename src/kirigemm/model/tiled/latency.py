"""Prices kernels on shapes. The sizes broadcast against the kernels' rates."""

from typing import NamedTuple

import numpy as np
from numpy import ceil, maximum, minimum

from kirigemm.hardware import Gpu
from kirigemm.model.tiled.counts import SECTOR_BYTES, element_bytes
from kirigemm.model.tiled.rates import Array, Rates, norm4
from kirigemm.problem import Kind


class Prices(NamedTuple):
    latency_us: Array
    waves: Array
    steps: Array
    active_sms: Array
    ctas_per_sm: Array
    steps_per_sm: Array
    l2_hit: Array
    llc_hit: Array
    multiply_us: Array
    smem_us: Array
    load_us: Array
    wait_us: Array
    memory_us: Array
    l2_us: Array
    llc_us: Array
    dram_us: Array
    prologue_us: Array
    loop_us: Array
    epilogue_us: Array
    reduce_us: Array


def prices(r: Rates, kind: Kind, gpu: Gpu, m: Array, n: Array, k: Array, batch: Array) -> Prices:
    c = gpu.tiled
    tiles_m, tiles_n, steps = ceil(m / r.block_m), ceil(n / r.block_n), ceil(k / r.depth)
    ctas = tiles_m * tiles_n * r.split_k * batch
    on_sm = ceil(ctas / r.max_sms)
    waves = ceil(on_sm / r.ctas_per_sm)
    busy_us = on_sm * (steps * r.busy_us + r.store_us) - r.store_us
    wait_us = waves * steps * r.alone_us + (waves - 1) * (r.prologue_us + r.epilogue_us)

    x_element, w_element = element_bytes(kind)
    x_bytes, w_bytes, out_bytes = (
        batch * m * k * x_element,
        batch * n * k * w_element,
        batch * m * n * kind.out.bits / 8,
    )
    x_splits = (k if kind.x_is_k_major else m) * (kind.x.bits / 8) % SECTOR_BYTES > 0
    w_splits = ((k if kind.w_is_k_major else n) * (kind.w.bits / 8) % SECTOR_BYTES > 0) & (not kind.sparse)
    loaded = x_bytes * tiles_n * (r.x_waste + x_splits * r.x_split_waste)
    loaded += w_bytes * tiles_m * (r.w_waste + w_splits * r.w_split_waste)
    l2_us = (loaded + batch * m * n * r.stored_bytes) / (gpu.l2_gb_per_s * 1e3 * c.l2_share)

    group = minimum(r.group_m, tiles_m)
    running = r.max_sms * r.ctas_per_sm

    def missed(cache_bytes: float, caches: int) -> Array:
        own_m, own_n, band = tiles_m, tiles_n, group
        if caches > 1:
            own_m, own_n = maximum(tiles_m / r.row_stride, 1), maximum(tiles_n / r.column_stride, 1)
            band = maximum(group / r.row_stride, 1)
            own_m, own_n = _patch(maximum(ctas / caches, 1), band, own_m, own_n)
        rows, columns = _patch(maximum(running / caches, 1), band, own_m, own_n)
        room = c.cache_share * cache_bytes / caches
        x_miss = np.clip(band * r.block_m * (k * x_element / room) - 1, 0, 1)
        w_miss = np.clip(own_n * r.block_n * (k * w_element / room) - 1, 0, 1)
        x_passes = tiles_n * (x_miss / columns + (1 - x_miss) / own_n)
        w_passes = tiles_m * (w_miss / rows + (1 - w_miss) / own_m)
        return x_bytes * x_passes + w_bytes * w_passes

    l2_missed = missed(gpu.l2_bytes, gpu.chiplets)
    dram_bytes = minimum(missed(gpu.llc_bytes, 1), l2_missed) if gpu.llc_bytes else l2_missed
    llc_us = (l2_missed + out_bytes) / (gpu.llc_gb_per_s * 1e3) if gpu.llc_bytes else 0 * l2_us
    dram_us = (dram_bytes + out_bytes) / (gpu.dram_gb_per_s * 1e3 * c.dram_share)

    loop_us = norm4(maximum(busy_us, wait_us), l2_us, llc_us, dram_us)
    reduce_us = r.reduce_us + batch * m * n * r.reduce_bytes / (gpu.l2_gb_per_s * 1e3 * c.l2_share)
    prologue_us = c.launch_us + r.prologue_us
    return Prices(
        latency_us=prologue_us + loop_us + r.epilogue_us + reduce_us,
        waves=waves,
        steps=steps,
        active_sms=minimum(ctas, r.max_sms),
        ctas_per_sm=r.ctas_per_sm,
        steps_per_sm=on_sm * steps,
        l2_hit=1 - minimum(l2_missed / loaded, 1),
        llc_hit=1 - dram_bytes / l2_missed,
        multiply_us=on_sm * steps * r.tensor_us,
        smem_us=on_sm * steps * r.smem_us,
        load_us=on_sm * steps * r.load_us,
        wait_us=wait_us - waves * steps * np.maximum(r.tensor_us, r.smem_us),
        memory_us=norm4(l2_us, llc_us, dram_us),
        l2_us=l2_us,
        llc_us=llc_us,
        dram_us=dram_us,
        prologue_us=prologue_us,
        loop_us=loop_us,
        epilogue_us=r.epilogue_us,
        reduce_us=reduce_us,
    )


def _patch(tiles: Array, band: Array, tiles_m: Array, tiles_n: Array) -> tuple[Array, Array]:
    """The rows and columns that so many consecutive tiles cover."""
    rows = minimum(minimum(maximum(band, tiles / tiles_n), tiles_m), tiles)
    return rows, minimum(tiles / rows, tiles_n)
