"""A stand-in for cuSPARSELt that works on host memory, reached through real C calls.

It reads descriptors as the library's manual defines them, so a wrong order, stride or operand gives a wrong product.
"""

import ctypes
import types

import ml_dtypes
import numpy as np
import torch

from kirigemm import sparse
from kirigemm.bench import cusparselt, cusparselt_binding

INVALID_VALUE, NOT_SUPPORTED = 3, 10


def install(monkeypatch):
    fake = FakeCusparselt()
    library = types.SimpleNamespace(cusparseLtGetErrorString=lambda status: f"status {status}".encode())
    for name, parameters in cusparselt_binding.PROTOTYPES.items():
        setattr(library, f"cusparseLt{name}", ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(fake.entry(name)))
    monkeypatch.setattr(cusparselt_binding, "_library", lambda: library)
    monkeypatch.setattr(cusparselt, "_handle", lambda library, ordinal: library.init())
    monkeypatch.setattr(cusparselt, "_stream", lambda: 0x5EA)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    return fake


def store(kind, address, value):
    kind.from_address(address).value = value


class FakeCusparselt:
    def __init__(self):
        self.records = {}
        self.failing = None  # the name of a function that reports an error
        self.streams = set()

    def entry(self, name):
        def call(*arguments):
            if name == self.failing:
                return NOT_SUPPORTED
            try:
                (self.destroy if name.endswith("Destroy") else getattr(self, name))(*arguments)
            except Exception as error:  # it cannot cross the C call
                print(f"cusparseLt{name}: {error!r}")
                return INVALID_VALUE
            return 0

        return call

    def destroy(self, record):
        del self.records[record]

    def Init(self, handle):
        assert handle % 16 == 0

    def GetVersion(self, handle, version):
        store(ctypes.c_int, version, 801)

    def DenseDescriptorInit(self, handle, record, rows, columns, stride, alignment, data_type, order, multiple=8):
        assert record % 16 == alignment % 16 == rows % multiple == columns % multiple == 0
        dtype = np.dtype({2: np.float16, 14: ml_dtypes.bfloat16}[data_type])
        strides = {1: (2, 2 * stride), 2: (2 * stride, 2)}[order]

        def view(address):
            memory = (ctypes.c_char * (2 * rows * columns)).from_address(address)
            return np.ndarray((rows, columns), dtype, memory, strides=strides)

        self.records[record] = types.SimpleNamespace(view=view, nbytes=2 * rows * columns, structured=multiple == 16)

    def StructuredDescriptorInit(self, *arguments):
        self.DenseDescriptorInit(*arguments[:-1], multiple=16)

    def MatmulDescriptorInit(self, handle, record, op_a, op_b, a, b, c, d, compute_type):
        a, b, d = (self.records[matrix] for matrix in (a, b, d))
        assert (a.structured, b.structured, op_a, compute_type) == (True, False, 0, 2)
        self.product = types.SimpleNamespace(a=a, b=b, d=d, transpose_b=op_b == 1)

    def MatmulAlgSelectionInit(self, handle, record, product, algorithm):
        self.records[record] = types.SimpleNamespace(config=0, product=self.product)

    def MatmulAlgGetAttribute(self, handle, algorithm, attribute, value, size):
        store(ctypes.c_int, value, {0: self.records[algorithm].config, 3: 1}[attribute])

    def MatmulPlanInit(self, handle, record, product, algorithm):
        self.records[record] = self.records[algorithm]

    def MatmulGetWorkspace(self, handle, plan, size):
        store(ctypes.c_size_t, size, 1000 * self.records[plan].config)

    def SpMMACompressedSize(self, handle, plan, compressed, scratch):
        store(ctypes.c_size_t, compressed, 16 + self.records[plan].product.a.nbytes)
        store(ctypes.c_size_t, scratch, 0)

    def SpMMACompress(self, handle, plan, dense, compressed, scratch, stream):
        # As in the real library, the format depends on the algorithm.
        store(ctypes.c_int, compressed, self.records[plan].config)
        ctypes.memmove(compressed + 16, dense, self.records[plan].product.a.nbytes)
        self.streams.add(stream)

    def SpMMAPrune(self, handle, product, dense, pruned, method, stream):
        view = self.product.a.view
        view(pruned)[:] = sparse.prune(view(dense), method=["tile", "strip"][method])
        self.streams.add(stream)

    def Matmul(self, handle, plan, alpha, a, b, beta, c, d, workspace, streams, stream_count):
        plan = self.records[plan]
        assert ctypes.c_int.from_address(a).value == plan.config
        assert [ctypes.c_float.from_address(scalar).value for scalar in (alpha, beta)] == [1, 0]
        assert all((c, workspace, stream_count == 1))
        left, right = plan.product.a.view(a + 16).astype(np.float32), plan.product.b.view(b).astype(np.float32)
        plan.product.d.view(d)[:] = left @ (right.T if plan.product.transpose_b else right)
        self.streams.add(ctypes.c_void_p.from_address(streams).value)

    def MatmulSearch(self, handle, plan, *arguments):
        self.Matmul(handle, plan, *arguments)
        self.records[plan].config = 7
