"""What every test can use: a fake GPU, and the `gpu` marker for tests that need a real one."""

import functools
import os

import pytest
from support.fake_gpu import FakeGpu

# No test sees the profiles that the user has stored.
os.environ["KIRIGEMM_PROFILE_DIR"] = os.path.join(os.path.dirname(__file__), "absent")


@pytest.fixture
def fake_gpu() -> FakeGpu:
    """One fake H200. `FakeGpu(...)` gives other machines."""
    return FakeGpu()


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and (reason := _why_no_hopper()):
        pytest.skip(reason)


@functools.cache
def _why_no_hopper() -> str | None:
    from kirigemm import runtime
    from kirigemm.errors import UnavailableError

    try:
        info = runtime.device_info(0)
    except UnavailableError as error:
        return f"needs a Hopper card. {error}"
    return None if info.arch == "sm_90" else f"needs a Hopper card, and {info.name} is {info.arch}"
