"""Prices many candidates on a shape at once.

    latency = prologue + a smooth maximum of what runs side by side + what the power limit adds + epilogue

A selection's time goes into NumPy's overhead on each operation. So the arrays are short, all of one shape and type,
and hold what can be worked out ahead. The arithmetic is +, -, *, / and sqrt alone: the same bits on any machine.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy import ceil, maximum, sqrt
from numpy.typing import NDArray

from kirigemm.hardware import Gpu
from kirigemm.kernels.hopper import layout_read
from kirigemm.kernels.hopper.candidates import Shape
from kirigemm.kernels.hopper.work import Work, m_class, work
from kirigemm.model.hopper.placement import SMS_PER_GPC, placements
from kirigemm.model.hopper.rates import STEP_PARTS, Rates
from kirigemm.problem import Kind

Row = NDArray[np.floating]

_SECTOR_BYTES = 32
_SIDE_BY_SIDE = ("multiplies", "latency", "instructions", "L2", "DRAM")
_MAX_SINGLE_PRECISION_SIZE = 2**18  # up to here counts are exact in float32, and fourth powers of times stay finite


class Prices(NamedTuple):
    """One value for each of `Model.candidates`."""

    latency_us: Row
    side_by_side_us: tuple[Row, Row, Row, Row, Row]  # as named in _SIDE_BY_SIDE
    power_us: Row
    fixed_us: Row
    waves: Row
    steps_per_sm: Row


class Model:
    """For one card and a class of shapes, all with at least `outputs` elements in the result."""

    def __init__(self, gpu: Gpu, work: Work, rates: Rates, outputs: int, dtype: type[np.floating]) -> None:
        self.gpu, self.kind, self._rates, self._dtype, c = gpu, work.kind, rates, dtype, gpu.constants
        cluster, ctas_per_sm = work.cluster.astype(np.intp), work.ctas_per_sm.astype(np.intp)
        resident = maximum(np.take(gpu.cluster_capacity, cluster - 1) * ctas_per_sm, 1)
        # Most splits have too many tiles on any shape of the class, and need not be priced.
        kept = np.flatnonzero(outputs <= work.outputs * resident * work.max_waves)
        self._kept: list[int] = kept.tolist()
        self.candidates = [work.candidates[index] for index in self._kept]

        self._placements, starts = placements(gpu)
        self._unit = np.array([work.unit_m, work.unit_n, work.step_k * work.split_k], dtype).take(kept, axis=1)
        self._unit_bytes = np.array([work.unit_x_bytes, work.unit_w_bytes], dtype).take(kept, axis=1)
        one = np.ones_like(work.cluster)
        columns = (
            one,
            resident,
            starts[cluster, ctas_per_sm] + 0.99,  # rounds up, when cut to an integer
            rates.step_us,
            rates.drift_us,
            rates.gap_us,
            rates.wait_us,
            rates.free_steps,
            rates.issue_us,
            rates.rounds_us,
            rates.repeated_bytes,
            one / c.later_wave_share,
            rates.energy_us,
            rates.prologue_us + rates.epilogue_us,
        )
        self._columns = tuple(np.array(columns, dtype).take(kept, axis=1))
        self._element_bytes = (work.kind.x.size_bytes, work.w_element_bytes, work.kind.out.size_bytes)
        self._macs_per_us = gpu.sm_count * work.macs_per_cycle * gpu.clock_mhz
        self._dram_bytes_per_us = c.dram_speed * gpu.dram_gb_per_s * 1e3
        self._write_us_per_byte = c.store_cost * SMS_PER_GPC / (gpu.sm_count * c.gpc_gb_per_s * 1e3)

    def prices(self, shape: Shape) -> Prices:
        (one, resident, first_placement, step_us, drift_us, gap_us, wait_us, free_steps, issue_us, rounds_us,
         repeated_bytes, first_wave, energy_us, fixed_us) = self._columns  # fmt: skip
        count = len(one)
        scalars = np.array(self._scalars(*shape), self._dtype).repeat(count).reshape(-1, count)
        counts = ceil(scalars[:3] / self._unit)
        steps = counts[2]

        units = in_matrix = counts[0] * counts[1]
        if shape.batch > 1:
            units = in_matrix * shape.batch
        waves = ceil(units / resident)
        later_waves, steps_per_cta = waves - one, waves * steps
        placed = self._placements.take((units / waves + first_placement).astype(np.intp), 1)  # see `Placement`

        steps_per_sm = steps_per_cta * placed[3]
        multiplies_us = steps_per_sm * step_us + later_waves * (steps * drift_us + gap_us)
        latency_us = (steps_per_cta - free_steps) * wait_us
        instructions_us = steps_per_cta * issue_us + later_waves * rounds_us

        # Clusters in one GPC that read the same rows at the same time mostly fetch them once. A row each for x and w.
        choices = counts[:2]
        distinct_bytes = choices * self._unit_bytes
        distinct_bytes /= choices + (placed[:2] if shape.batch == 1 else np.minimum(placed[:2], in_matrix - one))
        l2_us = distinct_bytes[0] + distinct_bytes[1]
        l2_us += repeated_bytes
        l2_us *= placed[2]
        l2_us *= later_waves + first_wave
        l2_us *= scalars[3]
        l2_us += scalars[4]
        dram_us = placed[5] * scalars[5] + placed[6] * scalars[6]

        # Near a balance, the SM, L2 and DRAM get in each other's way: they meet in a 4-norm.
        powers = np.array((maximum(maximum(multiplies_us, latency_us), instructions_us), l2_us, dram_us))
        powers *= powers
        powers *= powers
        total_us = sqrt(sqrt(powers[0] + powers[1] + powers[2]))

        power_us, fixed_us = units * steps * energy_us * scalars[7], fixed_us * placed[7] + placed[4]
        total_us += power_us
        total_us += fixed_us
        side_by_side_us = (multiplies_us, latency_us, instructions_us, l2_us, dram_us)
        return Prices(total_us, side_by_side_us, power_us, fixed_us, waves, steps_per_sm)

    def _scalars(self, m: int, n: int, k: int, batch: int) -> tuple[float, ...]:
        """What is the same for every candidate."""
        c, l2_bytes = self.gpu.constants, self.gpu.l2_bytes
        # The weights are cold. Activations come from the last kernel and go to the next through L2, as far as they fit.
        x_size, w_size, out_size = self._element_bytes
        x_bytes, out_bytes = x_size * batch * m * k, out_size * batch * m * n
        spilled_x = x_bytes if 1.5 * x_bytes > l2_bytes else 1.5 * x_bytes * x_bytes / l2_bytes
        spilled_out = out_bytes if 2 * out_bytes > l2_bytes else 2 * out_bytes * out_bytes / l2_bytes
        dram_bytes = w_size * batch * n * k + spilled_x + c.write_back_share * spilled_out
        stream_us = dram_bytes / self._dram_bytes_per_us
        onset = c.bunching_onset_us / stream_us
        peak_us = batch * m * n * k / self._macs_per_us
        return (
            m,
            n,
            k,
            k * c.later_wave_share,
            out_bytes * self._write_us_per_byte,
            stream_us,
            stream_us / (1 + onset * onset),  # as far as the stream is a long one
            peak_us / (peak_us + c.throttle_onset_us),  # how much of the power limit is felt
        )

    def bound(self, prices: Prices, index: int) -> str:
        """The name of what most limits one candidate."""
        multiplies, latency, instructions, l2, dram = prices.side_by_side_us
        terms_us = (
            multiplies.item(index),
            latency.item(index),
            instructions.item(index),
            l2.item(index),
            dram.item(index),
        )
        longest_us = max(terms_us)
        if prices.fixed_us.item(index) > longest_us:
            return "launch"
        if longest_us > terms_us[0]:
            return _SIDE_BY_SIDE[terms_us.index(longest_us)]
        if prices.power_us.item(index) > longest_us / 10:
            return "power"
        return STEP_PARTS[self._rates.busiest_part[self._kept[index]]]

    def terms_us(self, prices: Prices, index: int) -> tuple[dict[str, float], dict[str, float]]:
        """One candidate's terms by name: those that run side by side, and those that add up to its latency."""
        rates, column, steps = self._rates, self._kept[index], prices.steps_per_sm.item(index)
        multiplies_us, *others_us = (max(row.item(index), 0.0) for row in prices.side_by_side_us)
        side_by_side = dict(zip(STEP_PARTS, (steps * rates.step_parts_us[:, column]).tolist(), strict=True))
        side_by_side["between tiles"] = max(multiplies_us - steps * rates.step_us.item(column), 0.0)
        side_by_side.update(zip(_SIDE_BY_SIDE[1:], others_us, strict=True))
        power_us, fixed_us = prices.power_us.item(index), prices.fixed_us.item(index)
        epilogue_us = rates.epilogue_us.item(column)
        return side_by_side, {
            "prologue": fixed_us - epilogue_us,
            "main loop": prices.latency_us.item(index) - power_us - fixed_us,
            "power limit": power_us,
            "epilogue": epilogue_us,
        }


def model_for(gpu: Gpu, kind: Kind, shape: Shape) -> Model:
    """Finer classes would have fewer candidates, but would not stay in the CPU's cache."""
    m, n, k, batch = shape
    outputs = 1 if batch * m * n < 2**16 else 2**16 if batch * m * n < 2**20 else 2**20
    modest = batch * m | n | k < _MAX_SINGLE_PRECISION_SIZE
    # An input whose lines are not even multiples of 16 bytes is copied, and then has whole sectors.
    x_line, w_line = (k, k) if kind.layout == "nt" or kind.x.bits != 16 else _lines(kind, shape)
    half = _SECTOR_BYTES * 4 // kind.x.bits
    split_loads = x_line % (2 * half) == half or w_line % (2 * half) == half
    out_line_bytes = n * kind.out.bits // 8
    store_alignment_bytes = _SECTOR_BYTES if out_line_bytes % _SECTOR_BYTES == 0 else 1 if out_line_bytes % 16 else 16
    return _model(gpu, kind, m_class(m), split_loads, store_alignment_bytes, outputs, modest)


def _lines(kind: Kind, shape: Shape) -> tuple[int, int]:
    return (shape.k if kind.x_is_k_major else shape.m, shape.k if kind.w_is_k_major else shape.n)


@functools.lru_cache(maxsize=1024)
def _model(gpu: Gpu, kind: Kind, m: int, split_loads: bool, store_alignment: int, outputs: int, modest: bool) -> Model:
    kind = kind._replace(layout=layout_read(kind))
    rates = _rates(gpu, kind, m, split_loads, store_alignment)
    return Model(gpu, work(kind, m), rates, outputs, np.float32 if modest else np.float64)


@functools.lru_cache(maxsize=256)
def _rates(gpu: Gpu, kind: Kind, m: int, split_loads: bool, store_alignment_bytes: int) -> Rates:
    return Rates(gpu, work(kind, m), split_loads, store_alignment_bytes)
