"""Finding the driver and asking about devices. Functions without `test_` run in a child, over a fake driver."""

import ctypes
import os
import threading

import pytest
from support.fake_gpu import FakeGpu, calls_so_far, driver, library

from kirigemm import runtime
from kirigemm.errors import DriverError, InputError, InputTypeError, UnavailableError

PRINT_BACKEND = "from kirigemm import runtime; print(runtime.backend())"


def test_importing_touches_no_driver(fake_gpu):
    assert fake_gpu.python("import kirigemm, kirigemm.runtime").log == []


def describe_h200():
    assert (runtime.backend(), runtime.device_count(), runtime.current_device()) == ("cuda", 2, 0)
    assert runtime.device_info(1) == runtime.DeviceInfo(
        "NVIDIA H200", (9, 0), "sm_90", 132, 60 << 20, 140 << 30, 232448, 1980000, 3201000, 6016
    )
    with pytest.raises(InputError, match="no device 2: the driver sees 2"):
        runtime.device_info(2)


def test_questions_create_no_context():
    assert FakeGpu(devices=2).python(describe_h200).calls("cuDevicePrimaryCtxRetain") == []


def describe_mi300x():
    info = runtime.device_info(0)
    assert (runtime.backend(), info.arch, info.sm_count, info.smem_per_block_bytes) == ("hip", "gfx942", 304, 65536)
    assert [runtime.cluster_capacity(0, size) for size in (1, 2)] == [304, 0]


def test_hip_serves_where_cuda_is_absent():
    assert FakeGpu("hip").python(describe_mi300x).calls("hipInit")


@pytest.mark.parametrize(
    ("gpu", "wanted", "chosen"),
    [(FakeGpu(), "", "cuda"), (FakeGpu(), "hip", "hip"), (FakeGpu(fail=("cuInit", 100)), "", "hip")],
)
def test_the_choice_between_two_drivers(gpu, wanted, chosen):
    env = {"KIRIGEMM_HIP_LIBRARY": str(library("hip")), "KIRIGEMM_BACKEND": wanted}
    assert gpu.python(PRINT_BACKEND, env=env).stdout.strip() == chosen


def test_the_driver_is_found_on_the_library_path(fake_gpu):
    env = {"KIRIGEMM_CUDA_LIBRARY": "", "LD_LIBRARY_PATH": str(library("cuda").parent)}
    assert fake_gpu.python(PRINT_BACKEND, env=env).calls("cuInit")


def test_an_unknown_backend_is_refused(fake_gpu):
    run = fake_gpu.python(PRINT_BACKEND, env={"KIRIGEMM_BACKEND": "metal"}, check=False)
    assert "InputError: KIRIGEMM_BACKEND must be cuda or hip, not 'metal'" in run.stderr


def find_no_gpu(reason):
    assert runtime.device_count() == 0
    for question in (runtime.backend, runtime.current_device, lambda: runtime.device_info(0)):
        with pytest.raises(UnavailableError, match=reason):
            question()


@pytest.mark.parametrize(
    ("gpu", "reason"),
    [
        (FakeGpu(None), r"NVIDIA driver \(libcuda.so.1\) could not be loaded.*libamdhip64.so\) could not be loaded"),
        (FakeGpu(devices=0), r"NVIDIA driver \(libcuda.so.1\) reports no device"),
        (FakeGpu(fail=("cuInit", 3)), "cuInit failed with CUDA_ERROR_NOT_INITIALIZED.*forked"),
    ],
)
def test_a_missing_gpu_is_explained(gpu, reason):
    gpu.python(find_no_gpu, reason)


def ask_for_capacities():
    driver().fakeCapture(1)
    for _ in range(2):
        assert [size * runtime.cluster_capacity(1, size) for size in (1, 2, 4, 8, 16)] == [132, 132, 120, 120, 112]


def test_cluster_capacity_is_cached_and_safe_during_a_capture():
    run = FakeGpu(devices=2).python(ask_for_capacities)
    assert [call["device"] for call in run.calls("cuModuleLoadDataEx", "cuOccupancyMaxActiveClusters")] == [1] * 5


def test_a_card_without_clusters_holds_none():
    run = FakeGpu(card="a100").python("from kirigemm import runtime; print(runtime.cluster_capacity(0, 2))")
    assert run.stdout == "0\n"


def work_beside_another_user():
    runtime.backend()
    context = ctypes.c_void_p()
    driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), 1)
    driver().cuCtxSetCurrent(context)
    with pytest.raises(DriverError, match="cuOccupancyMaxActiveClusters failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
        runtime.cluster_capacity(0, 2)
    assert calls_so_far("cuOccupancyMaxActiveClusters")[0]["device"] == 0
    assert runtime.current_device() == 1


def test_the_callers_context_returns_even_after_a_failure():
    FakeGpu(devices=2, fail=("cuOccupancyMaxActiveClusters", 700)).python(work_beside_another_user)


def ask_from_threads():
    answers = []
    threads = [threading.Thread(target=lambda: answers.append(runtime.cluster_capacity(0, 4))) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert answers == [30] * 8


def test_threads_start_the_driver_once(fake_gpu):
    run = fake_gpu.python(ask_from_threads)
    assert [len(run.calls(name)) for name in ("cuInit", "cuDevicePrimaryCtxRetain", "cuModuleLoadDataEx")] == [1, 1, 1]


def fork_before_and_after_use():
    for _ in range(2):
        if os.fork() == 0:
            try:
                print(runtime.device_count(), flush=True)
            except UnavailableError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        assert runtime.device_count() == 1


def test_a_child_has_the_gpu_only_if_forked_before_its_use(fake_gpu):
    before, after = fake_gpu.python(fork_before_and_after_use).stdout.splitlines()
    assert before == "1"
    assert "forked after its parent had started the GPU driver" in after


@pytest.mark.parametrize(
    ("ordinal", "size", "error"),
    [(-1, 1, InputError), (0, 0, InputError), (0, 17, InputError), ("0", 1, InputTypeError), (0, 2.0, InputTypeError)],
)
def test_bad_numbers_are_refused(ordinal, size, error):
    with pytest.raises(error, match="must be"):
        runtime.cluster_capacity(ordinal, size)
