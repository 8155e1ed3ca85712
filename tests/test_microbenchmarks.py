"""The microbenchmarks compile, and their host code recovers a pretended card's constants over the fake driver."""

import itertools
import tomllib
from types import SimpleNamespace

import pytest
from support.compilers import pinned
from support.fake_gpu import FakeGpu, calls_so_far

from kirigemm import runtime
from kirigemm.calibration import microbenchmarks
from kirigemm.hardware.constants import DEFAULTS

H200 = runtime.DeviceInfo("NVIDIA H200", (9, 0), "sm_90", 132, 60 * 2**20, 2**37, 227 * 2**10)
CYCLE_US = 1 / 2000
PRETENDED = {
    "launch_us": 1.0,
    "dependent_launch_us": 0.5,
    "load_latency_us": 0.4,
    "load_bytes_per_cycle": 64.0,
    "store_bytes_per_cycle": 32.0,
    "multicast_cycles": 200.0,
}


@pytest.mark.parametrize("version", ["12.8", "13.0"])
def test_the_kernels_compile_cleanly(version):
    for source in {each.launches(1)[0].source for each in microbenchmarks.experiments(H200).values()}:
        compiled = pinned(version).compile(source, "sm_90")
        assert not compiled.slowdowns
        assert "warning" not in compiled.log


def test_a_lap_of_the_chain_reads_each_line_once():
    chain = microbenchmarks.chain()
    *lap, end = itertools.accumulate(range(microbenchmarks.LINKS), lambda index, _: chain[index], initial=0)
    assert end == 0
    assert len({index // 32 for index in lap}) == microbenchmarks.LINKS


def pretended_us(launch):
    """Prices a launch in the driver's log, on a card that has the constants of `PRETENDED`."""
    card = SimpleNamespace(**PRETENDED)
    *earlier, count = (int.from_bytes(bytes.fromhex(each), "little") for each in launch["parameters"])
    start_us = card.dependent_launch_us if launch["dependent"] else card.launch_us
    if launch["kernel"] == "chase":
        return start_us + count * card.load_latency_us
    if launch["kernel"] == "copy":
        byte_cycles = earlier[-1] / card.load_bytes_per_cycle + count / card.store_bytes_per_cycle
        return start_us + microbenchmarks.BOX_BYTES * byte_cycles * CYCLE_US
    return start_us + count * {"hold": 1, "meet": card.multicast_cycles}[launch["kernel"]] * CYCLE_US


def run_with_pretended_times():
    from kirigemm.calibration import timing

    def call_us(contender):
        before = len(calls_so_far())
        contender(0)
        return 5 + sum(pretended_us(call) for call in calls_so_far()[before:] if "parameters" in call)

    timing.stream = lambda: SimpleNamespace(cuda_stream=0)
    timing.compare = lambda contenders, *_, **__: {name: call_us(each) for name, each in contenders.items()}
    microbenchmarks.main()


def test_the_constants_are_recovered(fake_gpu):
    printed = fake_gpu.python(run_with_pretended_times).stdout
    assert tomllib.loads(printed) == {"constants": PRETENDED}
    assert set(microbenchmarks.MEASURED) <= set(DEFAULTS)


def test_another_architecture_is_refused():
    run = FakeGpu(card="a100").python(run_with_pretended_times, check=False)
    assert "UnsupportedError: The microbenchmarks need a Hopper card" in run.stderr
