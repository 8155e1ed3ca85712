"""Compiles a kernel of your own with NVRTC, launches it, and checks the result. Needs an NVIDIA GPU."""

import numpy as np

from kirigemm import jit, runtime
from kirigemm.launch import Source

CODE = """
extern "C" __global__ void scale_and_shift(float* x, float scale, float shift, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) x[i] = scale * x[i] + shift;
}
"""

values = np.arange(1000, dtype=np.float32)

with runtime.Context() as context:
    device = runtime.device_info(context.device)
    cubin = jit.cubin(Source("scale_and_shift", CODE), device.arch)
    kernel = runtime.Module(context, cubin).function("scale_and_shift")

    stream = runtime.Stream(context)
    x = runtime.Memory(context, values.nbytes)
    x.write(values, stream)
    kernel.launch(4, 256, x, np.float32(2), np.float32(1), np.int32(values.size), stream=stream)
    result = x.read(np.float32, stream)

np.testing.assert_array_equal(result, 2 * values + 1)
print(f"{result.size} values are right on {device.name}.")
