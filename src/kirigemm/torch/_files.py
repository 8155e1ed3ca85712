"""Finds a checkpoint's weights among its tensors, and reads them one at a time."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kirigemm.checkpoint import source
from kirigemm.errors import FormatError, UnsupportedError

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_CODES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F4": torch.float4_e2m1fn_x2}
_CODES |= {"I8": torch.int8, "U8": torch.uint8}
_TYPES = FLOATS | _CODES | {"F8_E8M0": torch.float8_e8m0fnu, "BOOL": torch.bool}
_TYPES |= {"I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
# A layer that has any of these is quantised, whatever the config's lists say.
_MARKS = re.compile(r"qweight|qzeros|g_idx|blocks|scales|weight_(packed|shape|zero_point|global_scale|scale\w*)")
_OF_A_STACK = re.compile(r"(.*_proj)_(blocks|scales|scale_inv|weight_scale|weight_scale_2|(?:input|activation)_scale)")


class Entry(NamedTuple):
    """An entry is one of the model's tensors as a checkpoint holds it: as it is, or as the parts of a quantised one."""

    name: str  # what it is called when it is not quantised
    parts: dict[str, source.Tensor]  # by their short names
    quantized: bool


def tensors_of(folder: Path) -> list[source.Tensor]:
    """Lists the tensors of model.safetensors, or of the shards in its index."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if not whole.exists() and not index.exists():
        raise FormatError(f"{folder} has neither {whole.name} nor {index.name}. Other formats are not read.")
    shards = [source._shard(whole)] if whole.exists() else source._indexed(index)
    return [tensor for shard in shards for tensor in shard.tensors]


def entries_of(tensors: list[source.Tensor], quantized: bool) -> list[Entry]:
    """Puts together the tensors of each quantised weight. `quantized` says whether the config has any."""
    layers: dict[str, dict[str, source.Tensor]] = defaultdict(dict)
    stacks = {found[1] for tensor in tensors if (found := _OF_A_STACK.fullmatch(tensor.name))}
    for tensor in tensors:
        prefix, dot, short = tensor.name.rpartition(".")
        if found := _OF_A_STACK.fullmatch(tensor.name):
            layers[found[1]]["weight_scale_inv" if found[2] == "scale_inv" else found[2]] = tensor
        elif tensor.name in stacks or short == "bias":
            layers[tensor.name]["weight"] = tensor
        else:
            layers[prefix + dot + "weight"][short] = tensor
    entries = []
    for name, parts in layers.items():
        has_codes = "weight" in parts and parts["weight"].dtype in _CODES and not name.endswith("bias")
        is_marked = any(map(_MARKS.fullmatch, parts)) if quantized else parts.keys() & {"qweight", "weight_packed"}
        if has_codes or is_marked:
            entries.append(Entry(name, parts, True))
        else:
            entries += [Entry(tensor.name, {"weight": tensor}, False) for tensor in parts.values()]
    return entries


def read(tensors: Sequence[source.Tensor]) -> Tensor:
    """Stacks tensors of one kind. They are read and not mapped, so a file's pages do not count as the process's."""
    first = tensors[0]
    if first.dtype not in _TYPES:
        raise UnsupportedError(f"The tensor {first.name!r} is {first.dtype}, which is not read.")
    rows = torch.empty((len(tensors), first.size_bytes), dtype=torch.uint8, device="cpu")
    for tensor, row in zip(tensors, rows.numpy(), strict=True):
        if (tensor.dtype, tensor.shape) != (first.dtype, first.shape):
            raise FormatError(f"The experts' tensors {first.name!r} and {tensor.name!r} differ in shape or type.")
        with tensor.path.open("rb") as file:
            file.seek(tensor.start_bytes)
            if file.readinto(row) < tensor.size_bytes:
                raise FormatError(f"{tensor.path} became shorter while it was being read.")
    shape = (*first.shape[:-1], -1) if first.dtype == "F4" else first.shape  # whose shape counts halves of bytes
    return rows.view(-1).view(_TYPES[first.dtype]).view(len(tensors), *shape)
