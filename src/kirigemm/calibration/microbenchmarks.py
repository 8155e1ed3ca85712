"""Measures the constants that are one physical quantity each: `python -m kirigemm.calibration.microbenchmarks`.

Each experiment repeats one thing, and is timed at a count and at twice that count. The difference leaves out whatever
happens once, such as the graph's start and the first reads from DRAM. It needs a Hopper card.
"""

import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import tomli_w
from numpy.typing import NDArray

from kirigemm import runtime
from kirigemm.errors import UnsupportedError
from kirigemm.launch import Launch, Pointer, Source, TensorMap, device_code
from kirigemm.lowering.bind import bind

MEASURED = (
    "launch_us",
    "dependent_launch_us",
    "load_latency_us",
    "load_bytes_per_cycle",
    "store_bytes_per_cycle",
    "multicast_cycles",
)

LINKS = 4096  # of the chain
STAGES, _BOX_LINES, _LINE_BYTES = 8, 128, 128
BOX_BYTES = _BOX_LINES * _LINE_BYTES
_THREADS = 384  # about those of a Hopper product
_TAIL_CYCLES = 4000  # for which a kernel runs on after it lets the next start; long enough to hide that one's launch
_FROM, _TO, _CHAIN = range(3)  # the operands


class Experiment(NamedTuple):
    repeats: int
    launches: Callable[[int], list[Launch]]  # that repeat the thing so many times


def chain() -> NDArray[np.uint32]:
    """Makes one cycle through word 0, of links in random order that lie too far apart to be fetched together."""
    slot_words, slots = 128, 8 * LINKS
    links = slot_words * np.append(0, 1 + np.random.default_rng(0).permutation(slots - 1)[: LINKS - 1])
    words = np.zeros(slots * slot_words, np.uint32)
    words[links] = np.roll(links, -1)
    return words


def chase(loads: int) -> Launch:
    return Launch(_source("chase"), (1, 1, 1), 1, (Pointer(_CHAIN), Pointer(_TO), _u32(loads)))


def copy(ctas: int, loads: int, stores: int) -> Launch:
    """Each CTA loads and then stores so many boxes, going round `STAGES` of its own."""
    sizes, strides_bytes = (_LINE_BYTES // 2, STAGES * _BOX_LINES, ctas), (_LINE_BYTES, STAGES * BOX_BYTES)
    box = (_LINE_BYTES // 2, _BOX_LINES, 1)
    maps = (TensorMap(operand, 2, sizes, strides_bytes, box, _LINE_BYTES) for operand in (_FROM, _TO))
    return Launch(_source("copy"), (ctas, 1, 1), 32, (*maps, _u32(loads), _u32(stores)), STAGES * (BOX_BYTES + 8))


def experiments(card: runtime.DeviceInfo) -> dict[str, Experiment]:
    sms = card.sm_count

    def hold(ctas: int, cycles: int, dependent: bool = False) -> Launch:
        smem_bytes = card.smem_per_block_bytes if dependent else 0  # so that the next grid cannot share its SMs
        return Launch(_source("hold"), (ctas, 1, 1), _THREADS, (_u32(cycles),), smem_bytes, dependent=dependent)

    def back_to_back(launch: Launch) -> Experiment:
        return Experiment(64, lambda count: [launch] * count)

    def meet(barriers: int) -> Launch:
        return Launch(_source("meet"), (2, 1, 1), _THREADS, (_u32(barriers),), card.smem_per_block_bytes, cluster=2)

    return {
        "cycle": Experiment(10**6, lambda count: [hold(1, count)]),
        "empty": back_to_back(hold(sms, 0)),
        "dependent": back_to_back(hold(sms // 2, _TAIL_CYCLES, dependent=True)),
        "DRAM load": Experiment(LINKS // 2, lambda count: [chase(count)]),
        "box load": Experiment(4096, lambda count: [copy(1, count, 0)]),
        "box store": Experiment(1024, lambda count: [copy(sms, STAGES, count)]),  # on every SM, as a wave ends
        "cluster barrier": Experiment(4096, lambda count: [meet(count)]),
    }


def time_experiments(device: int) -> dict[str, float]:
    """Gives the microseconds of one repeat of each experiment, on torch's current device."""
    from kirigemm.calibration import timing  # which needs torch

    card = runtime.device_info(device)
    if card.arch != "sm_90":
        raise UnsupportedError(f"The microbenchmarks need a Hopper card, and the {card.name} is {card.arch}.")
    boxes = np.random.default_rng(0).integers(2**32, size=card.sm_count * STAGES * BOX_BYTES // 4, dtype=np.uint32)
    stream, chosen = timing.stream().cuda_stream, experiments(card)
    with runtime.Context(device) as context:
        operands = []
        for words in (boxes, boxes, chain()):
            operands.append(runtime.Memory(context, words.nbytes))
            operands[-1].write(words, stream)

        def contender(launches: list[Launch]) -> Callable[[int], object]:
            launchers, addresses = [bind(each, device) for each in launches], [each.address for each in operands]

            def call(_: int) -> None:
                for launcher in launchers:
                    launcher(stream, *addresses)

            return call

        contenders = {
            (name, times): contender(experiment.launches(times * experiment.repeats))
            for name, experiment in chosen.items()
            for times in (1, 2)
        }
        # A turn is one call, so each call finds L2 emptied.
        times_us = timing.compare(contenders, 1, expected_us=1000, turns=15, turn_us=1000)
    return {name: (times_us[name, 2] - times_us[name, 1]) / each.repeats for name, each in chosen.items()}


def quantities(repeat_us: Mapping[str, float]) -> dict[str, float]:
    """Gives the constants of `MEASURED`."""
    cycle_us = repeat_us["cycle"]
    return {
        "launch_us": repeat_us["empty"],
        "dependent_launch_us": repeat_us["dependent"] - _TAIL_CYCLES * cycle_us,
        "load_latency_us": repeat_us["DRAM load"],  # since a stage waits for its weights, which are not in L2
        "load_bytes_per_cycle": BOX_BYTES * cycle_us / repeat_us["box load"],
        "store_bytes_per_cycle": BOX_BYTES * cycle_us / repeat_us["box store"],
        "multicast_cycles": repeat_us["cluster barrier"] / cycle_us,
    }


def main() -> None:
    found = quantities(time_experiments(runtime.current_device()))
    print(tomli_w.dumps({"constants": {name: float(f"{found[name]:.3g}") for name in MEASURED}}), end="")


def _source(entry: str) -> Source:
    sizes = f"[[maybe_unused]] constexpr unsigned {STAGES=}, {BOX_BYTES=}, BOX_LINES={_BOX_LINES};"
    return Source(entry, f"#define {entry.upper()}\n{sizes}\n{device_code('microbenchmarks.cu')}", "sm_90a")


def _u32(value: int) -> bytes:
    return struct.pack("I", value)


if __name__ == "__main__":
    main()
