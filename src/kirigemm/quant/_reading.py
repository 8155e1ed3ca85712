"""Reads a layer of a quantised checkpoint. Every tensor is checked against its scheme, and none is guessed at."""

import json
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kirigemm.arithmetic import ceil_div
from kirigemm.dtypes import E4M3, INT4
from kirigemm.errors import FormatError, InputError, InputTypeError, UnsupportedError
from kirigemm.formats.quantized import GROUP_COLUMNS, Encoding
from kirigemm.problem import MAX_SIZE
from kirigemm.quant import _device
from kirigemm.quant._namespace import INTEGERS, Namespace
from kirigemm.quant._numbers import WIDE, any_not_finite
from kirigemm.quant._origin import Origin, TensorForm, usual_zero
from kirigemm.quant._parts import Parts
from kirigemm.quant._schemes import Scheme, schemes_of
from kirigemm.quant._storage import Storage
from kirigemm.runtime import libraries
from kirigemm.runtime.arrays import Array


def checked_layer(tensors: Mapping[str, Any], config: Any) -> "CheckedLayer":
    """Finds the one scheme of the config that the tensors fit."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(tensors, Mapping) or not isinstance(config, Mapping):
        raise InputTypeError("from_checkpoint takes two dictionaries: a layer's tensors, and the quantization_config.")
    config_json = sys.intern(json.dumps(dict(config), default=str))  # a model's layers share one copy
    arrays = {str(name): libraries.describe(value, f"The tensor {name!r}") for name, value in tensors.items()}
    _device.refuse_capture("from_checkpoint", *arrays.values())
    layers: list[CheckedLayer] = []
    errors: list[InputError] = []
    for scheme in schemes_of(json.loads(config_json), {name: array.dtype for name, array in arrays.items()}):
        try:
            layers.append(CheckedLayer(scheme, arrays, config_json))
        except InputError as error:
            errors.append(error)
    if not layers:
        reasons = dict.fromkeys(map(str, errors))
        raise errors[0] if len(reasons) == 1 else FormatError(f"No config group fits the layer. {' '.join(reasons)}")
    if len({(layer.encoding, layer.k) for layer in layers}) > 1:
        raise FormatError("Several of the config_groups fit this layer's tensors. Pass a config with only its own.")
    return layers[0]


class CheckedLayer:
    """Holds a layer's tensors once their names, types and shapes have been found to fit a scheme."""

    def __init__(self, scheme: Scheme, arrays: Mapping[str, Array], config_json: str) -> None:
        self.scheme, self.arrays, self.config_json = scheme, arrays, config_json
        self._check_names()
        self.stack, self.n, self.k = self._sizes()
        # The small tensors are read on the host, and a stack may have one of them for all its matrices.
        large = {scheme.codes.name, *[storage.name for storage in self._grids() if not scheme.per_tensor]}
        self.small = {name: np.array(array.numpy()) for name, array in arrays.items() if name not in large}
        self.shared = frozenset(name for name in self.small if self.stack and self._is_shared(name))
        self.encoding = self._encoding()
        self._check_shapes()
        self.encoding = self.encoding._replace(reordered=self._is_reordered())

    def origin(self) -> Origin:
        scheme = self.scheme
        aside = {name: array for name, array in self.small.items() if name not in (scheme.sizes, scheme.group_index)}
        dims = len(self.stack) + 1  # of a column that is stored flat
        forms = {
            name: TensorForm(array.dtype, array.element_bytes, flat=name not in self.small and len(array.shape) == dims)
            for name, array in self.arrays.items()
            if name not in aside
        }
        counts_matrices = scheme.sizes in self.small and self.small[scheme.sizes].shape == (3,)
        return Origin(self.n, self.config_json, scheme, forms, aside, self.shared, counts_matrices)

    def parts(self, xp: Namespace, index: tuple[int, ...]) -> Parts:
        """Reads one matrix, and checks its values. `index` is empty unless there is a stack."""
        scheme, encoding = self.scheme, self.encoding
        scales, zeros, factors, order = self._grid(xp, scheme.scales, index), None, None, None
        if any_not_finite(scales, encoding.scale):
            raise self._fault(scheme.scales.name, "holds NaN or infinity")
        if scheme.zeros in self._grids():
            zeros = self._grid(xp, scheme.zeros, index)
            if scheme.symmetric and (zeros != usual_zero(encoding)).any():
                raise self._fault(scheme.zeros.name, "holds other zero points than its symmetric config allows")
            if encoding.code is INT4 and scheme.zeros.per_word == 1 and (zeros > 15).any():
                raise self._fault(scheme.zeros.name, "holds zero points that 4 bits cannot")
        if scheme.factor:
            number = self._small(scheme.factor, index).astype(np.float32).reshape(())
            with np.errstate(all="ignore"):
                factor = np.float32(1) / number if scheme.factor_divides else number
            if not np.isfinite([number, factor]).all():
                raise self._fault(scheme.factor, f"is {number}, which gives no finite weights")
            factors = xp.full((self.n,), float(factor), "float32")
        if encoding.reordered:
            order = xp.upload(np.argsort(self._small(scheme.group_index, index), kind="stable").astype(np.int32))
        tensor = xp.bits(self.arrays[scheme.codes.name])[index]
        tensor = tensor.reshape(self.n, -1) if scheme.in_blocks else tensor

        def codes(rows: slice) -> Any:
            band = scheme.codes.read(xp, tensor, rows, self.k)
            if encoding.code is E4M3 and any_not_finite(band, E4M3):
                raise self._fault(scheme.codes.name, "holds NaN")
            return band if order is None else band[:, order]

        return Parts(encoding, self.n, self.k, codes, scales, zeros, factors, order)

    def _grid(self, xp: Namespace, storage: Storage, index: tuple[int, ...]) -> Any:
        """Reads the scales or the zero points."""
        rows, groups = self._grid_shape()
        if self.scheme.per_tensor:
            one = self._small(storage.name, index).reshape(1, 1)
            value = storage.read(xp, xp.upload(one.view(INTEGERS[one.itemsize])), slice(0, 1), 1)
            return xp.module.broadcast_to(value, (rows, 1))
        tensor = xp.bits(self.arrays[storage.name])[index].reshape(storage.shape(rows, groups))
        return storage.read(xp, tensor, slice(0, rows), groups)

    def _grids(self) -> list[Storage]:
        return [
            storage for storage in (self.scheme.scales, self.scheme.zeros) if storage and storage.name in self.arrays
        ]

    def _grid_shape(self) -> tuple[int, int]:
        return ceil_div(self.n, self.encoding.group_rows), self.encoding.groups(self.k)

    def _small(self, name: str, index: tuple[int, ...]) -> NDArray[Any]:
        return np.asarray(self.small[name] if name in self.shared else self.small[name][index])

    def _is_shared(self, name: str) -> bool:
        shape = self.arrays[name].shape
        is_vector = name in (self.scheme.sizes, self.scheme.group_index) or name.endswith("bias")
        return shape[:1] != self.stack or (is_vector and len(shape) == 1)

    def _check_names(self) -> None:
        scheme = self.scheme
        for name in scheme.names:
            if name not in self.arrays and name not in scheme.optional:
                given = ", ".join(self.arrays) or "none"
                raise FormatError(f"A layer in {scheme.title} needs the tensor {name!r}. These were given: {given}.")
        for name in self.arrays:
            if name not in scheme.names and name not in scheme.aside:
                raise self._fault(name, "is not one that the format has, and might change the weight")
        allowed = {storage.name: [*storage.types] for storage in (scheme.codes, *self._grids())}
        allowed |= {name: ["int32", "int64"] for name in (scheme.sizes, scheme.group_index)}
        allowed[scheme.factor] = [dtype.array_name for dtype in WIDE]
        for name, array in self.arrays.items():
            if array.dtype not in allowed.get(name, [array.dtype]):
                raise self._fault(name, f"must hold {' or '.join(allowed[name])}, not {array.dtype}")

    def _sizes(self) -> tuple[tuple[int, ...], int, int]:
        """Gives the count of matrices if there is a stack, and n and k."""
        scheme, storage = self.scheme, self.scheme.codes
        shape, dims = self.arrays[storage.name].shape, 2 + scheme.in_blocks
        if len(shape) - dims not in (0, 1) or 0 in shape:
            raise self._fault(storage.name, f"has shape {list(shape)}, but needs {dims} sizes above 0, or one more")
        stack, rows, columns = shape[:-dims], shape[-dims], math.prod(shape[1 - dims :])
        n, k = (columns, rows) if storage.transposed else (rows, columns)
        n, k = (n * storage.per_word, k) if storage.along_n else (n, k * storage.per_word)
        if scheme.sizes in self.arrays:  # the last element of a row may not be full
            sizes = self.arrays[scheme.sizes].numpy()
            k = int(sizes.flat[-1]) if sizes.size and k - storage.per_word < sizes.flat[-1] <= k else k
            if sizes.tolist() not in ([n, k], [*stack, n, k], [[n, k]] * sum(stack)) or not sizes.size:
                raise self._fault(scheme.sizes, f"is {sizes.tolist()}, but {storage.name!r} holds {n} x {k} codes")
        if max(n, k) > MAX_SIZE:
            raise UnsupportedError(f"The weight is {n} x {k}, past the limit of {MAX_SIZE:,} a side.")
        return stack, n, k

    def _encoding(self) -> Encoding:
        scheme = self.scheme
        columns = scheme.group_columns
        if columns not in GROUP_COLUMNS and columns < self.k:
            raise UnsupportedError(f"A group_size of {columns} is not supported. These are: 16, 32, 64, 128 or a row.")
        code, scale = (storage.types[self.arrays[storage.name].dtype] for storage in (scheme.codes, scheme.scales))
        columns = columns if columns in GROUP_COLUMNS else 0
        return Encoding(code, scale, columns, scheme.group_rows, not scheme.symmetric, bool(scheme.factor))

    def _check_shapes(self) -> None:
        scheme, codes = self.scheme, self.arrays[self.scheme.codes.name]
        if scheme.in_blocks:
            self._expect(scheme.codes.name, (*self._grid_shape(), scheme.group_columns // scheme.codes.per_word))
        for storage in self._grids():
            array, shape = self.arrays[storage.name], storage.shape(*self._grid_shape())
            if scheme.per_tensor:
                self._expect(storage.name, (1,), (), (1, 1))
                continue
            self._expect(storage.name, shape, *[shape[:1]] * (not scheme.group_columns and not storage.transposed))
            if (type(array), array.device) != (type(codes), codes.device):
                raise InputError(f"{storage.name!r} must have the library and the device of {scheme.codes.name!r}.")
        if scheme.factor:
            self._expect(scheme.factor, (1,), (), (1, 1))
        if scheme.group_index in self.arrays:
            self._expect(scheme.group_index, (self.k,))

    def _is_reordered(self) -> bool:
        groups = self.small.get(self.scheme.group_index)
        in_order = np.arange(self.k) // (self.encoding.group_columns or self.k)
        if groups is None or (groups == in_order).all():
            return False
        if (np.sort(groups) != in_order).any():
            raise self._fault(self.scheme.group_index, "does not give each group its share of the columns")
        return True

    def _expect(self, name: str, *shapes: tuple[int, ...]) -> None:
        allowed = [(*(() if name in self.shared else self.stack), *shape) for shape in shapes]
        if self.arrays[name].shape not in allowed:
            needed = f"a weight of shape {[*self.stack, self.n, self.k]} needs {[*self.stack, *shapes[0]]}"
            raise self._fault(name, f"has shape {list(self.arrays[name].shape)}, but {needed}")

    def _fault(self, name: str, fault: str) -> FormatError:
        return FormatError(f"The tensor {name!r} of this layer in {self.scheme.title} {fault}.")
