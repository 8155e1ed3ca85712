"""The runtime's objects. Functions without `test_` run in a child, over a fake driver."""

import gc
import os
import struct
import sys
import threading

import numpy as np
import pytest
from support import objects as scenarios
from support.fake_gpu import FakeGpu, calls_so_far, driver
from support.mgpu import KERNEL, PTX, image
from support.native_build import ROOT

from kirigemm import runtime
from kirigemm.errors import DriverError, InputError, UnavailableError

both_vendors = pytest.mark.parametrize("vendor", ["cuda", "hip"])
RELEASES = ("cuMemFree_v2", "cuModuleUnload", "cuStreamDestroy_v2", "cuEventDestroy_v2")


def test_the_example(fake_gpu, tmp_path):
    run = fake_gpu.run(sys.executable, ROOT / "examples" / "own_kernel.py", env={"KIRIGEMM_CACHE_DIR": str(tmp_path)})
    assert run.stdout == "1000 values are right on NVIDIA H200.\n"
    assert run.launches[0]["parameters"][1:] == [
        struct.pack(*value).hex() for value in (("f", 2), ("f", 1), ("i", 1000))
    ]


@both_vendors
def test_work_flows_through_streams_and_events(vendor):
    run = FakeGpu(vendor, devices=2).python(scenarios.work_flows_through_streams_and_events, vendor, 1)
    assert {launch["device"] for launch in run.launches} == {1}


def test_bad_arguments_are_refused(fake_gpu):
    assert fake_gpu.python(scenarios.bad_arguments_are_refused).launches == []


def make_one_of_each(context):
    x, kernel = runtime.Memory(context, 64), runtime.Module(context, PTX).function(KERNEL.decode())
    stream = runtime.Stream(context)
    kernel.launch(1, 16, x, np.float32(2), np.float32(1), np.int32(16), stream=stream)
    return [stream, runtime.Event(context), kernel, x]


def release_in_every_way():
    def released():
        return [len(calls_so_far(name)) for name in RELEASES]

    gc.disable()
    context = runtime.Context()
    make_one_of_each(context)  # dropped with the launch still queued
    assert released() == [1] * 4
    stream, event, kernel, x = make_one_of_each(context)
    assert released() == [1] * 4
    for resource in (x, kernel.module, stream, event) * 2:
        resource.close()
    assert released() == [2] * 4
    with context:
        stream, *_kept = make_one_of_each(context)
    assert released() == [3] * 4
    with pytest.raises(InputError, match="The stream is closed"):
        stream.synchronize()
    with pytest.raises(InputError, match="The context is closed"):
        runtime.Stream(context)

    survivors = make_one_of_each(runtime.Context())
    if os.fork() == 0:
        with pytest.raises(UnavailableError, match="forked"):
            survivors[0].synchronize()
        survivors.clear()
        os._exit(0)
    assert os.wait()[1] == 0
    driver().fakeShutDown()
    survivors.clear()
    assert released() == [3] * 4


def test_each_object_is_released_once(fake_gpu):
    assert fake_gpu.python(release_in_every_way).stderr == ""


def close_after_a_fault():
    x = runtime.Memory(runtime.Context(), 64)
    with pytest.raises(DriverError, match="cuCtxSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
        x.close()


def test_closing_raises_a_kernels_failure():
    FakeGpu(fail=("cuCtxSynchronize", 700)).python(close_after_a_fault)


def mix_devices():
    *_, kernel, x = make_one_of_each(runtime.Context(0))
    stream, event, _, y = make_one_of_each(runtime.Context(1))
    for mixed in (lambda: kernel.launch(1, 1, y), lambda: x.read(stream=stream), lambda: x.write(y)):
        with pytest.raises(InputError, match="is on device 1, not 0"):
            mixed()
    event.record(stream)
    runtime.Stream(x.context).wait(event)
    assert runtime.current_device() == 0


def test_objects_of_two_devices_do_not_mix():
    FakeGpu(devices=2).python(mix_devices)


def close_under_a_launching_thread():
    for _ in range(20):
        context, launched, errors = runtime.Context(), threading.Event(), []
        stream, _, kernel, x = make_one_of_each(context)

        def launch(kernel=kernel, x=x, stream=stream, launched=launched, errors=errors):
            try:
                while True:
                    kernel.launch(1, 16, x, np.float32(1), np.float32(0), np.int32(16), stream=stream)
                    launched.set()
            except InputError as error:
                errors.append(str(error))

        thread = threading.Thread(target=launch)
        thread.start()
        assert launched.wait(30)
        context.close()
        thread.join()
        assert errors[0].endswith("is closed.")


def test_closing_under_another_threads_call_is_safe():
    FakeGpu(record=False).python(close_under_a_launching_thread)


def load_for_the_other_vendor():
    with pytest.raises(InputError, match="for AMD GPUs, but the back end is cuda"):
        runtime.Module(runtime.Context(), image("hip"))


def test_an_image_for_the_other_vendor_is_refused(fake_gpu):
    fake_gpu.python(load_for_the_other_vendor)
