"""A sparse layer's entries in a state dict. Its header is a tensor too, since safetensors holds nothing else."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kirigemm.dtypes import as_dtype
from kirigemm.errors import FormatError, InputError
from kirigemm.sparse import SparseMatrix
from kirigemm.sparse._host_format import validate

VERSION = 1
DATA, HEADER = "compressed", "format"
STORED_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Those that a layer may have. The header names a type by its place here.
TYPES = (torch.bfloat16, torch.float16, torch.float32)


class Entry(NamedTuple):
    matrix: SparseMatrix
    dtype: torch.dtype  # the layer's


def header(matrix: SparseMatrix, dtype: torch.dtype) -> Tensor:
    fields = [VERSION, *matrix.shape, TYPES.index(STORED_TYPES[matrix.dtype]), TYPES.index(dtype)]
    return torch.tensor(fields, device="cpu")


def check_version(version: object, what: str) -> None:
    if version != VERSION:
        raise FormatError(f"{what} has format version {version}, and this release reads version {VERSION}.")


def read(state: Mapping[str, Any], prefix: str, shape: tuple[int, ...]) -> Entry | None:
    """The entry of a layer of that shape, checked so that a kernel can safely read it; None if the state has none."""
    data, fields = state.get(prefix + DATA), state.get(prefix + HEADER)
    if data is None and fields is None:
        return None
    what = f"The sparse layer {prefix.removesuffix('.')!r}"
    if not isinstance(data, Tensor) or not isinstance(fields, Tensor):
        raise FormatError(f"{what} needs both the tensors {prefix + DATA!r} and {prefix + HEADER!r}.")
    values = fields.tolist() if fields.dtype is torch.int64 and fields.ndim == 1 else []
    if values:
        check_version(values[0], what)
    if len(values) != 5 or values[3] not in range(len(STORED_TYPES)) or values[4] not in range(len(TYPES)):
        raise FormatError(f"{what} has a damaged header.")
    _, n, k, stored, dtype = values
    if (n, k) != shape:
        raise InputError(f"{what} was saved with shape {(n, k)}, but has shape {shape} in the model.")
    try:
        matrix = SparseMatrix(data.contiguous(), (n, k), list(STORED_TYPES)[stored])
        validate(matrix.to("cpu", library="numpy").data, n, k, as_dtype(matrix.dtype))
    except InputError as error:
        raise FormatError(f"{what} is damaged: {str(error).removesuffix('.')}.") from None
    return Entry(matrix, TYPES[dtype])
