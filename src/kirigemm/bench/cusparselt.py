"""NVIDIA's cuSPARSELt as a peer in benchmarks, called directly on the copy that torch brings.

torch's own wrapper builds a plan at every call, which would say more about the wrapper than about the library.
Here the plan, the workspace and the padding of the tokens are all made beforehand, and a call is one
`cusparseLtMatmul` on the current stream, which a CUDA graph can capture.
"""

import contextlib
import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from types import TracebackType
from typing import Any, Self

import torch

from kirigemm.errors import DriverError, InputError, UnavailableError, UnsupportedError, unknown_name
from kirigemm.jit.libraries import open_first

_WHEEL_FOLDERS = {"libcusparseLt.so.0": "nvidia/cusparselt/lib"}

_MATRIX = [c_void_p, c_void_p, c_int64, c_int64, c_int64, c_uint32, c_int, c_int]
_MATMUL = [*[c_void_p] * 10, c_int]
# The parameters of each function, named without its "cusparseLt". All return a status.
PROTOTYPES: dict[str, list[Any]] = {
    "Init": [c_void_p],
    "GetVersion": [c_void_p, c_void_p],
    "DenseDescriptorInit": _MATRIX,
    "StructuredDescriptorInit": [*_MATRIX, c_int],
    "MatDescriptorDestroy": [c_void_p],
    "MatmulDescriptorInit": [c_void_p, c_void_p, c_int, c_int, c_void_p, c_void_p, c_void_p, c_void_p, c_int],
    "MatmulAlgSelectionInit": [c_void_p, c_void_p, c_void_p, c_int],
    "MatmulAlgSelectionDestroy": [c_void_p],
    "MatmulAlgGetAttribute": [c_void_p, c_void_p, c_int, c_void_p, c_size_t],
    "MatmulPlanInit": [c_void_p] * 4,
    "MatmulPlanDestroy": [c_void_p],
    "MatmulGetWorkspace": [c_void_p] * 3,
    "Matmul": _MATMUL,
    "MatmulSearch": _MATMUL,
    "SpMMAPrune": [c_void_p, c_void_p, c_void_p, c_void_p, c_int, c_void_p],
    "SpMMACompressedSize": [c_void_p] * 4,
    "SpMMACompress": [c_void_p] * 6,
}

_DATA_TYPES = {torch.float16: 2, torch.bfloat16: 14}
_PRUNE_METHODS = {"tile": 0, "strip": 1}
_COLUMN_MAJOR, _ROW_MAJOR = 1, 2
_AS_STORED, _TRANSPOSED = 0, 1
_COMPUTE_32F = 2
_HALF_SPARSE = 0
_DEFAULT_ALGORITHM = 0
_CONFIG_ID, _SPLIT_K = 0, 3
_ALIGNMENT_BYTES = 16
_TOKEN_MULTIPLE, _WEIGHT_MULTIPLE = 8, 16

# Room for any of the library's opaque records, which need 16-byte alignment and took 13 KB before version 0.7.
_Record = ctypes.c_longdouble * 1024


def version() -> str:
    """The version of the cuSPARSELt in use, such as "0.8.0"."""
    number = c_int()
    _call("GetVersion", _handle(torch.cuda.current_device()), byref(number))
    return f"{number.value // 1000}.{number.value % 1000 // 100}.{number.value % 100}"


def pad_tokens(x: torch.Tensor) -> torch.Tensor:
    """`x` with rows of zeros added up to the multiple that the library asks for."""
    missing = -len(x) % _TOKEN_MULTIPLE
    return torch.nn.functional.pad(x, (0, 0, 0, missing)) if missing else x


class Plan:
    """The product of `tokens` rows (padded as by `pad_tokens`) with weights like `weight`, on the current device.

    The weight is the library's left operand and the result is column-major, so that both inputs run along k and the
    result lies in memory as `x @ w.T` does. Use it in a `with` block, which frees the library's records.
    """

    def __init__(self, weight: torch.Tensor, tokens: int = 128) -> None:
        n, k = weight.shape
        if weight.dtype not in _DATA_TYPES or n % _WEIGHT_MULTIPLE or k % _WEIGHT_MULTIPLE:
            raise UnsupportedError(
                f"cuSPARSELt needs a bf16 or fp16 weight whose sizes are multiples of {_WEIGHT_MULTIPLE}, "
                f"not {n} x {k} of {weight.dtype}."
            )
        self._m, self._n, self._k = tokens + -tokens % _TOKEN_MULTIPLE, n, k
        self._dtype, self._device = weight.dtype, weight.device
        self._handle = _handle(torch.cuda.current_device())
        self._product, self._algorithm, self._plan = _Record(), _Record(), _Record()
        with contextlib.ExitStack() as records:
            self._describe(records)
            self._allocate()
            self._records = records.pop_all()

    def search(self, x: torch.Tensor, pruned: torch.Tensor) -> None:
        """Lets the library time its kernels and keep the fastest. Compress afterwards: the format may change."""
        self._multiply("MatmulSearch", x, self.compress(pruned))
        self._allocate()

    def __call__(self, x: torch.Tensor, compressed: torch.Tensor) -> torch.Tensor:
        """`x @ w.T`, in a buffer that the plan owns and the next call overwrites."""
        self._multiply("Matmul", x, compressed)
        return self._out

    def prune(self, weight: torch.Tensor, method: str, out: torch.Tensor | None = None) -> torch.Tensor:
        """`weight` made 2:4 by the method "strip" or "tile"."""
        if method not in _PRUNE_METHODS:
            raise unknown_name("pruning method", method, _PRUNE_METHODS)
        out = torch.empty_like(weight) if out is None else out
        source, target = (self._address(matrix, self._n) for matrix in (weight, out))
        _call("SpMMAPrune", self._handle, self._product, source, target, _PRUNE_METHODS[method], _stream())
        return out

    def compress(self, pruned: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """The bytes of `pruned` in the library's format. It does not check that the matrix is 2:4."""
        out = self._bytes(self._compressed_bytes) if out is None else out
        source, target = self._address(pruned, self._n), self._compressed_address(out)
        _call("SpMMACompress", self._handle, self._plan, source, target, self._scratch.data_ptr(), _stream())
        return out

    def __str__(self) -> str:
        return f"algorithm {self._setting(_CONFIG_ID)}, split-K {self._setting(_SPLIT_K)}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._records.close()

    def _describe(self, records: contextlib.ExitStack[Any]) -> None:
        def matrix(kind: str, rows: int, columns: int, order: int, *sparsity: int) -> object:
            record, stride = _Record(), columns if order == _ROW_MAJOR else rows
            layout = (rows, columns, stride, _ALIGNMENT_BYTES, _DATA_TYPES[self._dtype], order, *sparsity)
            _call(f"{kind}DescriptorInit", self._handle, record, *layout)
            records.callback(_call, "MatDescriptorDestroy", record)
            return record

        w = matrix("Structured", self._n, self._k, _ROW_MAJOR, _HALF_SPARSE)
        x = matrix("Dense", self._m, self._k, _ROW_MAJOR)
        out = matrix("Dense", self._n, self._m, _COLUMN_MAJOR)
        _call(
            "MatmulDescriptorInit", self._handle, self._product, _AS_STORED, _TRANSPOSED, w, x, out, out, _COMPUTE_32F
        )
        _call("MatmulAlgSelectionInit", self._handle, self._algorithm, self._product, _DEFAULT_ALGORITHM)
        records.callback(_call, "MatmulAlgSelectionDestroy", self._algorithm)
        _call("MatmulPlanInit", self._handle, self._plan, self._product, self._algorithm)
        records.callback(_call, "MatmulPlanDestroy", self._plan)

    def _allocate(self) -> None:
        """The buffers that the plan's algorithm needs."""
        workspace, compressed, scratch = c_size_t(), c_size_t(), c_size_t()
        _call("MatmulGetWorkspace", self._handle, self._plan, byref(workspace))
        _call("SpMMACompressedSize", self._handle, self._plan, byref(compressed), byref(scratch))
        self._compressed_bytes = compressed.value
        self._workspace, self._scratch = self._bytes(workspace.value), self._bytes(scratch.value)
        self._out = torch.zeros(self._m, self._n, dtype=self._dtype, device=self._device)

    def _multiply(self, function: str, x: torch.Tensor, compressed: torch.Tensor) -> None:
        inputs = self._compressed_address(compressed), self._address(x, self._m)
        alpha, beta, out = byref(c_float(1)), byref(c_float(0)), self._out.data_ptr()
        workspace, streams = self._workspace.data_ptr(), (c_void_p * 1)(_stream())
        _call(function, self._handle, self._plan, alpha, *inputs, beta, out, out, workspace, streams, 1)

    def _setting(self, attribute: int) -> int:
        value = c_int()
        _call("MatmulAlgGetAttribute", self._handle, self._algorithm, attribute, byref(value), ctypes.sizeof(value))
        return value.value

    def _bytes(self, count: int) -> torch.Tensor:
        # Never empty, since the library takes a null address for a mistake.
        return torch.zeros(max(count, _ALIGNMENT_BYTES), dtype=torch.uint8, device=self._device)

    def _address(self, matrix: torch.Tensor, rows: int) -> int:
        if matrix.shape != (rows, self._k) or matrix.dtype != self._dtype or not matrix.is_contiguous():
            raise InputError(f"This plan needs a contiguous {rows} x {self._k} matrix of {self._dtype}.")
        return matrix.data_ptr()

    def _compressed_address(self, compressed: torch.Tensor) -> int:
        if compressed.nbytes < self._compressed_bytes or not compressed.is_contiguous():
            raise InputError(f"This plan's compressed weights take {self._compressed_bytes:,} contiguous bytes.")
        return compressed.data_ptr()


def _stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


@functools.cache
def _handle(ordinal: int) -> object:
    """The library's state for the current device, whose number is `ordinal`. It lasts as long as the process."""
    handle = _Record()
    _call("Init", handle)
    return handle


def _call(function: str, *arguments: object) -> None:
    library = _library()
    if status := getattr(library, f"cusparseLt{function}")(*arguments):
        raise DriverError(f"cusparseLt{function} failed: {library.cusparseLtGetErrorString(status).decode()}.")


@functools.cache
def _library() -> ctypes.CDLL:
    library = open_first(_WHEEL_FOLDERS)
    if library is None or not hasattr(library, "cusparseLtGetErrorString"):
        raise UnavailableError(
            "cuSPARSELt is missing or too old. It comes with torch's CUDA builds, or as nvidia-cusparselt-cu13."
        )
    for function, parameters in PROTOTYPES.items():
        getattr(library, f"cusparseLt{function}").argtypes = parameters
    library.cusparseLtGetErrorString.restype = ctypes.c_char_p
    return library
