"""In a child over the fake driver: passes CPU tensors off as a GPU's, so that they take the whole way of a call.

`compute_on_host` then does what the recorded launches ask: the staging kernel runs from its own source, and a stand-in
for the Hopper kernel holds the plan to that kernel's contract and multiplies with NumPy.
"""

import ctypes
import functools
import json
import os
import struct
import tempfile
from pathlib import Path

import numpy as np
from support.native_build import build

import kirigemm as kg
from kirigemm.dtypes import INPUTS, as_dtype
from kirigemm.kernels import hopper, staging
from kirigemm.kernels.sparsify.layout import compressed_shape
from kirigemm.launch import Launch, Pointer, Source
from kirigemm.runtime import arrays

_FIELDS = struct.Struct("10q")
_STAND_IN = Source(
    "stand_in",
    'struct Fields { long long values[10]; }; extern "C" __global__ void stand_in(void*, void*, void*, Fields) {}',
)
allocated = []  # while computing on the host, which happens after a call has dropped its scratch


def tensors_on(device=0):
    """From now on torch's CPU tensors are on that device. NumPy arrays stay on the host."""

    def describe(torch, tensor, name):
        array = _describe_torch(torch, tensor, name)
        array.device = device
        return array

    arrays._describe_torch = describe
    arrays.TorchArray.stream = lambda self: 0


_describe_torch = arrays._describe_torch


def compute_on_host():
    tensors_on(0)
    hopper.launch = _stand_in_launch
    log = open(os.environ["FAKE_GPU_LOG"])  # noqa: SIM115  (followed for the life of the child)
    empty, allocator = arrays.TorchArray.empty, arrays.TorchArray.allocator
    arrays.TorchArray.empty = lambda *arguments: _poisoned(empty(*arguments).owner, arrays.describe)
    arrays.TorchArray.allocator = lambda *arguments: functools.partial(
        lambda make: _poisoned(make()), allocator(*arguments)
    )

    def computing(multiply):
        def call(*arguments, **keywords):
            allocated.clear()
            result = multiply(*arguments, **keywords)
            for record in map(json.loads, log):
                if record["call"].startswith("cuLaunchKernel"):
                    _execute(record)
            return result

        return call

    kg.linear, kg.matmul = computing(kg.linear), computing(kg.matmul)


def address_in(parameter):
    """Of a pointer in the driver's log, or of one of its tensor maps."""
    return int.from_bytes(bytes.fromhex(parameter)[:8], "little")


def _poisoned(tensor, wrap=lambda tensor: tensor):
    allocated.append(tensor.fill_(float("nan")))
    return wrap(tensor)


def _stand_in_launch(problem, config, gpu, *, x_stride, w_stride, out_strides, out_aligned):
    kind = (INPUTS.index(as_dtype(problem.dtype)), problem.sparse)
    fields = _FIELDS.pack(problem.m, problem.n, problem.k, *kind, x_stride, w_stride, *out_strides, out_aligned)
    return Launch(_STAND_IN, (1, 1, 1), 32, (Pointer(0), Pointer(1), Pointer(2), fields))


def _execute(launch):
    addresses, fields = map(address_in, launch["parameters"][:-1]), bytes.fromhex(launch["parameters"][-1])
    if launch["kernel"] == _STAND_IN.entry:
        _multiply(*addresses, *_FIELDS.unpack(fields))
    else:
        _staging_kernel().run(launch["grid"][0], launch["block"][0], *map(ctypes.c_void_p, addresses), fields)


def _multiply(x, w, out, m, n, k, dtype_index, sparse, x_stride, w_stride, row_stride, column_stride, out_aligned):
    dtype = INPUTS[dtype_index]
    assert min(m, n, k) >= 1
    assert x % 16 == w % 16 == 2 * x_stride % 16 == 2 * w_stride % 16 == 0
    assert min(x_stride, w_stride) >= k
    assert out_aligned == (out % 16 == 0)

    def matrix(address, shape, strides):
        return arrays.Array(None, address, shape, strides, "", 2, None)._bits().view(dtype.numpy)

    if sparse:
        data = np.ctypeslib.as_array(ctypes.cast(w, ctypes.POINTER(ctypes.c_uint8)), compressed_shape(n, k, dtype))
        weight = kg.sparse.SparseMatrix(data, (n, k), dtype.name).to_dense()
    else:
        weight = matrix(w, (n, k), (w_stride, 1))
    product = matrix(x, (m, k), (x_stride, 1)).astype(np.float32) @ weight.astype(np.float32).T
    matrix(out, (m, n), (row_stride, column_stride))[...] = product


@functools.cache
def _staging_kernel():
    shim = Path(__file__).with_name("staging_on_host.cpp")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "staging.cpp")
        before, after = shim.read_text().split("#include STAGING_SOURCE")
        source.write_text(before + staging.source().text + after)
        return ctypes.CDLL(str(build("staging.so", [source], "-shared", "-fPIC")))
