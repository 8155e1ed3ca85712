"""Prices kernels on shapes.

    latency = launch + prologue + main loop + epilogue + reduction

The main loop is a smooth maximum of the busiest SM's time and those of the caches, DRAM and the power limit. No term
grows with a card's rates, SM count or cache sizes, so a faster card is never slower. The arithmetic is +, -, *, / and
sqrt alone: the same bits on any machine.
"""

from typing import Any

import numpy as np
from numpy import ceil, maximum, minimum, sqrt, square

from kirigemm.hardware import Gpu
from kirigemm.model.tiled.counts import LINE_BYTES, element_bytes
from kirigemm.model.tiled.rates import Array, Rates
from kirigemm.problem import Kind

_HOT_ROWS_OFFSET = 3  # CTAs drift apart along k, which spreads even one row's reads over a few lines


class Prices:
    """The sizes are at least 1, and broadcast against the rates, in whose precision the work is done.

    `select_many` spends its time here, so whatever only describes a price is a property.
    """

    latency_us: Array
    loop_us: Array
    l2_us: Array
    waves: Array
    steps: Array  # of one CTA
    _on_sm: Array  # CTAs that the busiest SM runs
    _launch_us: Array
    _past_l2_bytes: Array
    _from_dram_bytes: Array

    def __init__(self, r: Rates, kind: Kind, gpu: Gpu, m: Any, n: Any, k: Any, batch: Any) -> None:
        c, self._rates, self._gpu = gpu.tiled, r, gpu
        x_element_bytes, w_element_bytes = element_bytes(kind)
        x_start = _start_bytes(k if kind.x_is_k_major else m, kind.x.bits)
        w_start = _start_bytes(k if kind.w_is_k_major else n, 8 * LINE_BYTES if kind.sparse else kind.w.bits)
        m, n, k, batch, x_start, w_start = np.array((m, n, k, batch, x_start, w_start), r.block_m.dtype)
        self._x_row_bytes, self._w_row_bytes, outputs = k * x_element_bytes, k * w_element_bytes, batch * m * n
        self._x_bytes, self._w_bytes = batch * m * self._x_row_bytes, batch * n * self._w_row_bytes

        self._tiles_m, self._tiles_n, self.steps = ceil(m / r.block_m), ceil(n / r.block_n), ceil(k / r.depth)
        self._ctas = self._tiles_m * self._tiles_n * r.split_k * batch
        self._on_sm = ceil(self._ctas / r.max_sms)
        self.waves = ceil(self._on_sm / r.ctas_per_sm)

        # The busiest SM. Its CTAs wait side by side, and work in turn.
        empty_places = self.waves * r.ctas_per_sm - self._on_sm
        turns = self._on_sm + c.tail_packing * minimum(minimum(empty_places, self.waves - 1), r.one)
        turns *= self._on_sm > self.waves  # a CTA that is alone waits for no other
        in_turn_us = turns * (self.steps * r.busy_us + r.ends_busy_us)
        sm_us = _norm4(in_turn_us, self.waves * (self.steps * r.alone_us + r.ends_us)) - r.ends_us

        # L2 serves whole lines, and a run that does not start on one may end in the next.
        x_lines = r.x_line_bytes + r.x_runs * maximum(r.x_run_bytes - x_start, r.one - 1)
        w_lines = r.w_line_bytes + r.w_runs * maximum(r.w_run_bytes - w_start, r.one - 1)
        x_lines *= minimum(m * r.x_row_share, 1 + r.hot_rows / (m + _HOT_ROWS_OFFSET))
        w_lines *= minimum(n * r.w_row_share, r.one)
        all_steps = self._ctas * self.steps
        self.l2_us = (all_steps * (x_lines + w_lines) + outputs * r.stored_bytes) * (
            1e-3 / gpu.l2_gb_per_s / c.l2_share
        )
        self.power_us = all_steps * r.energy_us

        out_bytes = outputs * (kind.out.bits / 8)
        self._band = minimum(r.group_m, self._tiles_m)
        self._past_l2_bytes = self._from_dram_bytes = self._missed_bytes(gpu.l2_bytes, gpu.chiplets)
        self._llc_us: list[Array] = []
        if gpu.llc_bytes:
            self._from_dram_bytes = minimum(self._missed_bytes(gpu.llc_bytes, 1), self._past_l2_bytes)
            self._llc_us.append((self._past_l2_bytes + out_bytes) * (1e-3 / gpu.llc_gb_per_s))
        self.dram_us = (self._from_dram_bytes + out_bytes) * (1e-3 / gpu.dram_gb_per_s / min(c.dram_share, 1))

        sm_us += c.queue_share * (self.l2_us + self.dram_us)
        self.loop_us = _norm4(sm_us, self.l2_us, self.dram_us, self.power_us, *self._llc_us)
        self.reduce_us = r.reduce_us + outputs * r.reduce_us_per_output
        self._launch_us = c.launch_us + c.dispatch_us * minimum(self._ctas, r.first_wave)
        self.latency_us = self._launch_us + r.ends_us + self.loop_us + self.reduce_us

    def _missed_bytes(self, cache_bytes: int, caches: int) -> Array:
        """What one level reads from the next.

        Tiles that run together share their loads. Later ones find a band's x, or all of w, as far as it fits.
        """
        r, band, own_m, own_n = self._rates, self._band, self._tiles_m, self._tiles_n
        if caches > 1:  # CTAs are dealt to the chiplets in turn, and each sees a part of the grid
            band, own_m = maximum(band / r.row_stride, r.one), maximum(own_m / r.row_stride, r.one)
            own_m, own_n = _patch(
                maximum(self._ctas / caches, r.one), band, own_m, maximum(own_n / r.column_stride, r.one)
            )
        rows, columns = _patch(maximum(r.running / caches, 1), band, own_m, own_n)
        room_bytes = self._gpu.tiled.cache_share * cache_bytes / caches
        x_passes = _passes(own_n, columns, band * r.block_m * (self._x_row_bytes / room_bytes))
        w_passes = _passes(own_m, rows, own_n * r.block_n * (self._w_row_bytes / room_bytes))
        if caches > 1:
            x_passes, w_passes = x_passes * self._tiles_n / own_n, w_passes * self._tiles_m / own_m
        missed_bytes: Array = self._x_bytes * x_passes + self._w_bytes * w_passes
        return missed_bytes

    @property
    def steps_per_sm(self) -> Array:
        return self._on_sm * self.steps

    @property
    def multiply_us(self) -> Array:
        return self.steps_per_sm * self._rates.tensor_us

    @property
    def smem_us(self) -> Array:
        return self.steps_per_sm * self._rates.smem_us

    @property
    def load_us(self) -> Array:
        return self.steps_per_sm * self._rates.load_us

    @property
    def wait_us(self) -> Array:
        """For which a CTA's steps wait on loads, barriers and its own instructions, over all waves."""
        r = self._rates
        return self.waves * self.steps * maximum(r.alone_us - maximum(maximum(r.tensor_us, r.smem_us), r.load_us), 0)

    @property
    def llc_us(self) -> Array:
        return sum(self._llc_us, np.zeros_like(self.l2_us))

    @property
    def memory_us(self) -> Array:
        return _norm4(self.l2_us, self.llc_us, self.dram_us)

    @property
    def prologue_us(self) -> Array:
        return self._launch_us + self._rates.prologue_us

    @property
    def epilogue_us(self) -> Array:
        return self._rates.epilogue_us

    @property
    def l2_hit(self) -> Array:
        loaded_bytes: Array = self._x_bytes * self._tiles_n + self._w_bytes * self._tiles_m
        return maximum(1 - self._past_l2_bytes / loaded_bytes, 0)

    @property
    def llc_hit(self) -> Array:
        return 1 - self._from_dram_bytes / self._past_l2_bytes


def _start_bytes(length: Any, bits: int) -> Any:
    """The largest power of two, up to a cache line, on a multiple of which every line of a matrix starts."""
    return np.gcd(np.asarray(length, np.int64) * bits, 8 * LINE_BYTES) / 8


def _patch(tiles: Array, band: Array, tiles_m: Array, tiles_n: Array) -> tuple[Array, Array]:
    """The rows and columns that so many consecutive tiles cover."""
    band = minimum(band, tiles)
    return minimum(maximum(band, tiles / tiles_n), tiles_m), minimum(tiles / band, tiles_n)


def _passes(readers: Array, together: Array, crowding: Array) -> Array:
    """How often an operand is fetched. It is kept while it takes up to 1 of the room, and lost once it takes 2."""
    passes: Array = 1 + (readers / together - 1) * (crowding.clip(1, 2) - 1)
    return passes


def _norm4(first: Array, *others: Array) -> Array:
    """Near the largest when one dominates, and more when they balance and so get in each other's way."""
    total = square(square(first))
    for term in others:
        total += square(square(term))
    norm: Array = sqrt(sqrt(total))
    return norm
