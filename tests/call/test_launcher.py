"""The generic launcher over the fake driver. Functions without `test_` run in a child."""

import ctypes
import struct
from dataclasses import replace

import pytest
from support.fake_gpu import calls_so_far, driver

from kirigemm.errors import InputError, UnsupportedError
from kirigemm.launch import Launch, Pointer, Source, TensorMap
from kirigemm.lowering.bind import bind

SOURCE = Source(
    "takes_all",
    """struct alignas(64) Map { char bytes[128]; };
    extern "C" __global__ void takes_all(const __grid_constant__ Map, void*, int) {}""",
)
MAP = TensorMap(1, 2, sizes=(72, 40), strides_bytes=(160,), box=(64, 8), swizzle_bytes=128, l2_promotion_bytes=256)
LAUNCH = Launch(SOURCE, (32, 2, 1), 96, (MAP, Pointer(0), struct.pack("i", 7)), 100_000, cluster=16, dependent=True)


@pytest.fixture(autouse=True)
def kernel_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KIRIGEMM_CACHE_DIR", str(tmp_path))


def launch_twice():
    launchers = [bind(LAUNCH, 0), bind(replace(LAUNCH, grid=(16, 1, 1)), 0)]
    context, stream = ctypes.c_void_p(), ctypes.c_void_p()
    assert driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == driver().cuCtxSetCurrent(context) == 0
    assert driver().cuStreamCreate(ctypes.byref(stream), 0) == 0
    launchers[0](stream.value, 2**40 + 2, 4096)
    launchers[1](0, 6, 8192)
    print(stream.value)


def launch_in_a_capture():
    launcher, context, stream = bind(LAUNCH, 0), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == driver().cuCtxSetCurrent(context) == 0
    assert driver().cuStreamCreate(ctypes.byref(stream), 0) == 0
    driver().fakeCapture(1)
    for other_is_dependent in (0, 1):
        driver().fakeCaptureKernel(other_is_dependent)
        for _ in range(2):
            launcher(stream.value, 0, 4096)


def test_a_captured_launch_is_plain_after_a_kernel_that_will_not_let_it_start_early(fake_gpu):
    assert [launch["dependent"] for launch in fake_gpu.python(launch_in_a_capture).launches] == [0, 1, 1, 1]


def test_fills_each_kind_of_parameter_and_loads_once(fake_gpu):
    run = fake_gpu.python(launch_twice)
    first, second = run.launches
    shape = {"grid": [32, 2, 1], "block": [96, 1, 1], "cluster": [16, 1, 1], "smem_bytes": 100_000, "dependent": 1}
    assert shape.items() <= first.items()
    assert (first["stream"], second["stream"], second["grid"]) == (int(run.stdout), 0, [16, 1, 1])
    for launch, words in ((first, (4096, 2**40 + 2, 7)), (second, (8192, 6, 7))):
        assert tuple(int.from_bytes(bytes.fromhex(value)[:8], "little") for value in launch["parameters"]) == words
    layout = {"sizes": [72, 40], "strides_bytes": [160], "box": [64, 8], "element_bytes": 2, "swizzle_bytes": 128}
    assert (layout | {"l2_promotion_bytes": 256}).items() <= run.calls("cuTensorMapEncodeTiled")[0].items()
    assert len(run.calls("cuModuleLoadDataEx")) == 1


def refuse():
    for changes, error, message in (
        ({"grid": (2**31, 1, 1)}, UnsupportedError, "beyond the device's limit"),
        ({"grid": (16, 1)}, InputError, r"grid = \(16, 1\)"),
        ({"smem_bytes": 1 << 20}, UnsupportedError, "shared memory"),
        ({"parameters": (7,)}, InputError, "not int"),
        ({"parameters": (Pointer(-1),)}, InputError, "operand = -1"),
        ({"parameters": (Pointer(20),)}, UnsupportedError, "at most 20 operands"),
        ({"parameters": (MAP,) * 9}, UnsupportedError, "8 may be tensor maps"),
        ({"parameters": (replace(MAP, strides_bytes=(150,)),)}, InputError, "multiples of 16 bytes"),
        ({"parameters": (replace(MAP, box=(64,)),)}, InputError, "as many box sizes"),
    ):
        with pytest.raises(error, match=message):
            bind(replace(LAUNCH, **changes), 0)
    launcher = bind(LAUNCH, 0)
    for addresses, message in (((16,), "takes 2 addresses, not 1"), ((16, -1), "not -1"), ((16, 18), "multiple of 16")):
        with pytest.raises(InputError, match=message):
            launcher(0, *addresses)
    assert calls_so_far("cuLaunchKernel", "cuLaunchKernelEx") == []


def test_refuses_a_wrong_launch_before_the_driver_runs_it(fake_gpu):
    fake_gpu.python(refuse)
