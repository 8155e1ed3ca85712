"""This module has a quantised matrix or stack, and the ways to read one and to put several together."""

import copy
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kirigemm.dtypes import BF16, FP16, SCALES, as_dtype
from kirigemm.errors import FormatError, InputError, InputTypeError, UnsupportedError
from kirigemm.formats.quantized import CODES, GROUP_COLUMNS, GROUP_ROWS, Encoding
from kirigemm.kernels.quantize import launches
from kirigemm.quant import _device, _origin, _parts
from kirigemm.quant._namespace import Namespace, namespace_of
from kirigemm.quant._numbers import WIDE
from kirigemm.quant._origin import Checkpoint, Origin
from kirigemm.quant._parts import Parts
from kirigemm.quant._reading import checked_layer
from kirigemm.runtime.arrays import Array
from kirigemm.runtime.eager import eager
from kirigemm.runtime.encoded import EncodedMatrix

_ALIGNMENT_BYTES = 16
_VERSION = 1  # of a pickle


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedMatrix(EncodedMatrix):
    """Holds a quantised weight in the form that the multiply reads. Get one from `quantize` or `from_checkpoint`.

    It is stored as [n, k], or as [e, n, k] for a stack, with its groups along k. Its transpose shares `data`, has the
    last two sizes of `shape` swapped, and has `transposed` set. `data` is uint8 [size_bytes] or [e, size_bytes], as
    formats/quantized.py lays it out.
    """

    encoding: Encoding
    transposed: bool = False
    dtype: str = ""  # what `to_dense` gives by default: "bf16", "fp16" or "fp32"
    origins: tuple[Origin, ...] = ()  # what `to_checkpoint` needs besides `data`, for each layer joined along n

    def __post_init__(self) -> None:
        shape = self._integer_shape()
        if len(shape) not in (2, 3) or min(shape) < 0:
            raise InputTypeError(f"A quantised matrix's shape is two or three sizes, not {self.shape!r}.")
        if not _is_encoding(self.encoding):
            raise InputTypeError(f"{self.encoding!r} is not the encoding of a quantised matrix.")
        usual = FP16 if self.encoding.scale is FP16 else BF16
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", as_dtype(self.dtype or usual, WIDE).name)
        self._checked_data()

    @staticmethod
    def _unchecked(
        data: Any,
        shape: tuple[int, ...],
        encoding: Encoding,
        transposed: bool = False,
        dtype: str = "bf16",
        origins: tuple[Origin, ...] = (),
    ) -> "QuantizedMatrix":
        """Makes a matrix quickly enough for every call, in a way that torch.compile can trace.

        Whatever reads `data` checks it first.
        """
        matrix = object.__new__(QuantizedMatrix)
        object.__setattr__(matrix, "data", data)
        object.__setattr__(matrix, "shape", shape)
        object.__setattr__(matrix, "encoding", encoding)
        object.__setattr__(matrix, "transposed", transposed)
        object.__setattr__(matrix, "dtype", dtype)
        object.__setattr__(matrix, "origins", origins)
        return matrix

    def _checked_data(self) -> Array:
        *stack, n, k = self._stored_shape
        data = self._bytes_of_shape((*stack, self.encoding.sections(n, k).size_bytes), "this matrix")
        if data.device is not None and data.address % _ALIGNMENT_BYTES:
            raise InputError(f"A quantised matrix's data must start on a multiple of {_ALIGNMENT_BYTES} bytes.")
        return data

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return self._swapped_shape if self.transposed else self.shape

    @property
    def T(self) -> "QuantizedMatrix":
        """Gives the transpose of the matrix, or of each matrix of a stack."""
        shape, transposed = self._swapped_shape, not self.transposed
        return self._view(self._unchecked(self.data, shape, self.encoding, transposed, self.dtype, self.origins))

    mT = T

    def __getitem__(self, index: int | slice) -> "QuantizedMatrix":
        """Gives one matrix of a stack, or a run of them. It shares the stack's memory."""
        if len(self.shape) == 2:
            raise InputTypeError("Only a stack of quantised matrices can be indexed.")
        try:
            chosen = range(self.shape[0])[_pinned(index)]
        except TypeError:
            raise InputTypeError(f"A stack takes one integer or slice as its index, not {index!r}.") from None
        except IndexError:  # which also ends a loop over the stack
            raise IndexError(f"A stack of {self.shape[0]} matrices has none at index {index}.") from None
        if isinstance(chosen, range) and (chosen.step != 1 or not chosen):
            raise InputError("A slice of a stack has a step of 1 and is not empty. kirigemm.quant.stack copies others.")
        index = slice(chosen.start, chosen.stop) if isinstance(chosen, range) else chosen
        data, origins = self.data[index], tuple(origin.of(index) for origin in self.origins)
        shape = (*data.shape[:-1], *self.shape[1:])
        return self._view(self._unchecked(data, shape, self.encoding, self.transposed, self.dtype, origins))

    @eager
    def to_dense(self, dtype: object = None) -> Any:
        """Gives the values in bf16, fp16 or fp32, in the library and on the device that hold `data`.

        Each is `(code - zero point) * scale * row factor`, worked in fp32 and then rounded to `dtype`.
        """
        data, element = self._checked_data(), as_dtype(self.dtype if dtype is None else dtype, WIDE)
        dense = data.empty(self._stored_shape, element.array_name)
        *stack, n, k = dense.shape
        if 0 not in self.shape and _device.has_kernels(data):
            expand = _device.launcher(data, launches.expand, self.encoding, n, k, element, k, matrices=math.prod(stack))
            expand(data.stream(), data.address, dense.address)
        elif 0 not in self.shape:
            with namespace_of(data) as xp:
                for parts, out in zip(self._parts(xp), xp.bits(dense).reshape(-1, n, k), strict=True):
                    _parts.expand(xp, parts, element, out)
        return dense.owner.swapaxes(-1, -2) if self.transposed else dense.owner

    @eager
    def to_checkpoint(self) -> Checkpoint:
        """Gives back the tensors and the quantization_config that the matrix was read from, as new arrays.

        A matrix from `quantize` gives a standard format. A transpose gives the tensors of the matrix that it views.
        """
        *stack, n, _ = self._stored_shape
        if 0 in self.shape:
            raise UnsupportedError("No checkpoint holds an empty matrix.")
        origin = _origin.merged(self.origins, self.encoding) if self.origins else _origin.standard(self.encoding, n)
        with namespace_of(self._checked_data()) as xp:
            return _origin.write(xp, origin, self._parts(xp), stack)

    @eager
    def split(self) -> tuple["QuantizedMatrix", ...]:
        """Gives copies of the matrices that `concatenate` joined into this one, or else just this one."""
        if len(self.origins) < 2:
            return (self,)
        (*stack, _, k), pieces, start = self._stored_shape, [], 0
        with namespace_of(self._checked_data()) as xp:
            for origin in self.origins:
                rows = slice(start, start := start + origin.rows)
                encoding = self.encoding._replace(group_rows=origin.scheme.group_rows)
                matrices = (_parts.rows_of(xp, parts, rows, encoding) for parts in self._parts(xp))
                piece = packed(xp, matrices, (*stack, origin.rows, k), encoding)
                pieces.append(replace(piece, dtype=self.dtype, origins=(origin,), _cuts_gradient=self._cuts_gradient))
        return tuple(piece.T if self.transposed else piece for piece in pieces)

    def _parts(self, xp: Namespace) -> Iterator[Parts]:
        *stack, n, k = self._stored_shape
        return (_parts.unpack(xp, data, self.encoding, n, k) for data in (self.data if stack else [self.data]))

    def __copy__(self) -> "QuantizedMatrix":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedMatrix":
        return replace(self, data=copy.deepcopy(self.data, memo))

    def __getstate__(self) -> dict[str, Any]:
        """Gives the standard tensors, so that the layout in memory is free to change."""
        layers = [_origin.pickled(piece.to_checkpoint()) for piece in self.split()]
        return {"version": _VERSION, "layers": layers, "transposed": self.transposed, "dtype": self.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != _VERSION:
            raise FormatError(f"This matrix was stored as version {state.get('version')!r}, but {_VERSION} is read.")
        layers = [from_checkpoint(*_origin.unpickled(layer)) for layer in state["layers"]]
        matrix = replace(concatenate(layers) if len(layers) > 1 else layers[0], dtype=state["dtype"])
        vars(self).update(vars(matrix.T if state["transposed"] else matrix))

    def __repr__(self) -> str:
        transposed = ", transposed=True" if self.transposed else ""
        return f"QuantizedMatrix(shape={self.shape}, {self.encoding}, device={self.device!r}{transposed})"


@eager
def from_checkpoint(tensors: Mapping[str, Any], quantization_config: Any) -> QuantizedMatrix:
    """Reads one layer, on the device that holds its tensors. It keeps no reference to them.

    `tensors` holds them by their short names, such as "qweight". With one more leading dimension they are a stack.
    `quantization_config` is that entry of config.json, or an object whose `to_dict()` gives it.
    """
    layer = checked_layer(tensors, quantization_config)
    with namespace_of(layer.arrays[layer.scheme.codes.name]) as xp:
        matrices = (layer.parts(xp, index) for index in np.ndindex(*layer.stack))
        matrix = packed(xp, matrices, (*layer.stack, layer.n, layer.k), layer.encoding)
    return replace(matrix, origins=(layer.origin(),))


@eager
def stack(matrices: Iterable[QuantizedMatrix]) -> QuantizedMatrix:
    """Copies matrices [n, k] of one shape and format into a stack [e, n, k]."""
    first, *_ = given = _alike(matrices)
    for matrix in given:
        if len(matrix.shape) != 2 or (matrix.shape, matrix.encoding) != (first.shape, first.encoding):
            raise InputError(f"A stack takes single matrices of one shape and encoding, not {first} and {matrix}.")
        if len(matrix.origins) != len(first.origins):
            raise InputError("The matrices of a stack must each be joined from the same count of layers.")
    origins = tuple(map(_origin.stacked, zip(*(matrix.origins for matrix in given), strict=True)))
    with namespace_of(first._checked_data()) as xp:
        data = xp.module.stack([matrix.data for matrix in given])
    cuts = any(matrix._cuts_gradient for matrix in given)
    shape = (len(given), *first.shape)
    return replace(first, data=data, shape=shape, dtype=_dtype_of(given), origins=origins, _cuts_gradient=cuts)


@eager
def concatenate(matrices: Iterable[QuantizedMatrix]) -> QuantizedMatrix:
    """Copies matrices, or stacks of them, into one that has all their rows, such as gate and up. `split` undoes it."""
    first, *_ = given = _alike(matrices)
    *count, _, k = first.shape
    encoding = first.encoding._replace(group_rows=1)
    for matrix in given:
        if (*matrix.shape[:-2], matrix.shape[-1], matrix.encoding._replace(group_rows=1)) != (*count, k, encoding):
            raise InputError(f"Matrices that are joined may differ only in n, unlike {first} and {matrix}.")
    # Blocks of rows keep their one scale if every join falls between two of them.
    rows = min(matrix.encoding.group_rows for matrix in given)
    if all(matrix.shape[-2] % rows == 0 for matrix in given[:-1]):
        encoding = encoding._replace(group_rows=rows)
    with namespace_of(first._checked_data()) as xp:
        pieces = zip(*(matrix._parts(xp) for matrix in given), strict=True)
        shape = (*count, sum(matrix.shape[-2] for matrix in given), k)
        joined = packed(xp, (_parts.joined(xp, parts, encoding) for parts in pieces), shape, encoding)
    origins = tuple(origin for matrix in given for origin in matrix.origins)
    origins = origins if all(matrix.origins for matrix in given) else ()
    cuts = any(matrix._cuts_gradient for matrix in given)
    return replace(joined, dtype=_dtype_of(given), origins=origins, _cuts_gradient=cuts)


def _dtype_of(matrices: Sequence[QuantizedMatrix]) -> str:
    """Gives a type for `to_dense` that holds what each matrix's own does."""
    first, *others = {matrix.dtype for matrix in matrices}
    return "fp32" if others else first


def _alike(matrices: Iterable[QuantizedMatrix]) -> Sequence[QuantizedMatrix]:
    given = [*matrices]
    if not given or not all(isinstance(matrix, QuantizedMatrix) for matrix in given):
        raise InputTypeError("This takes a list of at least one QuantizedMatrix, and nothing else.")
    if any(matrix.transposed or 0 in matrix.shape for matrix in given):
        raise InputError("Matrices are put together as they are stored: none may be transposed or empty.")
    if len({(type(data), data.device) for data in map(QuantizedMatrix._checked_data, given)}) > 1:
        raise InputError("The matrices must be held by one library, on one device.")
    return given


def packed(xp: Namespace, matrices: Iterable[Parts], shape: tuple[int, ...], encoding: Encoding) -> QuantizedMatrix:
    """Packs one matrix after another into new memory."""
    *stack, n, k = shape
    data = xp.full((*stack, encoding.sections(n, k).size_bytes), 0, "uint8")
    for parts, out in zip(matrices, data if stack else [data], strict=True):
        _parts.pack(xp, parts, out)
    return QuantizedMatrix(data, shape, encoding)


def _pinned(index: int | slice) -> int | slice:
    """Gives an index in plain integers, where torch.compile may have made them symbolic."""
    if not isinstance(index, slice):
        return operator.index(index)
    return slice(*(None if each is None else operator.index(each) for each in (index.start, index.stop, index.step)))


def _is_encoding(encoding: object) -> bool:
    return (
        isinstance(encoding, Encoding)
        and encoding.code in CODES
        and encoding.scale in SCALES
        and encoding.group_columns in GROUP_COLUMNS
        and encoding.group_rows in GROUP_ROWS
    )
