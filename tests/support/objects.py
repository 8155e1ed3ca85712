"""Uses of the runtime's objects that run over fake and real drivers alike."""

import numpy as np
import pytest
from support.mgpu import KERNEL, PTX, image, on_a_new_thread

from kirigemm import jit, runtime
from kirigemm.errors import DriverError, InputError, InputTypeError, UnsupportedError
from kirigemm.launch import Source

_TILE = """extern "C" __global__ void tile(int* x) {
  __shared__ int words[10000];
  words[threadIdx.x] = x[0];
  __syncthreads();
  x[1] = words[x[2]];
}"""


def work_flows_through_streams_and_events(vendor: str = "cuda", device: int = 0) -> None:
    with runtime.Context(device) as context:
        kernel = runtime.Module(context, image(vendor)).function(KERNEL.decode())
        first, second = runtime.Stream(context), runtime.Stream(context)
        start, done = runtime.Event(context), runtime.Event(context)
        x, y = runtime.Memory(context, 1024), runtime.Memory(context, 1024, managed=True)
        arguments = np.float32(2), np.float32(1), np.int32(256)

        x.write(np.arange(512, dtype=np.float32)[::2], first)
        start.record(first)
        kernel.launch(8, (32, 1), x, *arguments, stream=first, smem_bytes=65536, cluster=2 if vendor == "cuda" else 1)
        done.record(first)
        second.wait(done)
        y.write(x, second)
        on_a_new_thread(lambda: kernel.launch(1, 256, np.uint64(y.address), *arguments, stream=second.handle))
        np.testing.assert_array_equal(y.read(np.float32, second), 8 * np.arange(256) + 3)
        assert done.since_us(start) > 0

        for value in (np.uint8(7), np.float16(-2), np.float32(1.5)):
            x.fill(value)
            assert set(x.read(value.dtype)) == {value}
        assert runtime.Memory(context, 0).read().size == 0


def bad_arguments_are_refused() -> None:
    context = runtime.Context()
    module, x, event = runtime.Module(context, PTX.decode()), runtime.Memory(context, 6), runtime.Event(context)
    kernel = module.function(KERNEL.decode())
    cubin = jit.compile_source(Source("tile", _TILE), "sm_90").cubin
    tile = runtime.Module(context, cubin).function("tile")
    arguments = x, np.float32(2), np.float32(1), np.int32(1)
    for call, error, reason in [
        (lambda: runtime.Context(99), InputError, "no device 99"),
        (lambda: runtime.Stream(0), InputTypeError, "context must be of type Context"),
        (lambda: runtime.Memory(context, -1), InputError, "size in bytes must be from 0"),
        (lambda: runtime.Memory(context, 2**44), DriverError, "OUT_OF_MEMORY"),
        (lambda: runtime.Module(context, None), InputTypeError, "must be of type bytes"),
        (lambda: runtime.Module(context, b"\xff" * 99), InputError, "corrupt"),
        (lambda: runtime.Module(context, cubin[:-100]), InputError, "truncated"),
        (lambda: runtime.Module(context, ".version 7.0 nonsense"), DriverError, "cuModuleLoadDataEx failed"),
        (lambda: module.function("absent"), InputError, "no kernel named 'absent'"),
        (lambda: module.function("scale_and_shift\0"), InputError, "NUL"),
        (lambda: kernel.launch(1, 1, x), InputError, r"takes arguments of \[8, 4, 4, 4\] bytes, not \[8\]"),
        (lambda: kernel.launch(1, 1, *arguments[:3], np.int64(1)), InputError, r"not \[8, 4, 4, 8\]"),
        (lambda: kernel.launch(1, 1, *arguments[:3], 1), InputTypeError, "Argument 3 .* np.int32"),
        (lambda: kernel.launch(0, 1, *arguments), InputError, "size of the grid must be from 1"),
        (lambda: kernel.launch((1, 1, 1, 1), 1, *arguments), InputError, "one to three sizes"),
        (lambda: kernel.launch((1, 65536), 1, *arguments), UnsupportedError, "beyond the device's limit"),
        (lambda: kernel.launch(3, 1, *arguments, cluster=2), InputError, "no multiple of the cluster"),
        (lambda: kernel.launch(1, 1, *arguments, stream=event), InputTypeError, "not Event"),
        (lambda: tile.launch(1, 1, x, smem_bytes=200_000), UnsupportedError, "40000 of static shared memory"),
        (lambda: x.write(np.zeros(7, np.uint8)), InputError, "7 bytes, and the memory 6"),
        (lambda: x.write([0] * 6), InputTypeError, "not list"),
        (lambda: x.read(np.float32), InputError, "no whole number"),
        (lambda: x.read(object), InputTypeError, "cannot be copied"),
        (lambda: x.fill(0), InputTypeError, "NumPy scalar"),
        (lambda: event.since_us(event), InputError, "must have been recorded"),
    ]:
        with pytest.raises(error, match=reason):
            call()
