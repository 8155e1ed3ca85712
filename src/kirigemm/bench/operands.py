"""Random operands for timings, on the current device."""

import torch

from kirigemm.dtypes import INT8, DType


def torch_type(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.array_name)
    return found


def random(shape: tuple[int, ...], dtype: DType, device: int | str = "cuda") -> torch.Tensor:
    """Normal values, which for int8 are spread as a quantised layer's are. Zeros would draw less power."""
    values = torch.randn(shape, device=device, dtype=torch.float32 if dtype.bits == 32 else torch.bfloat16)
    return (values.mul_(32).clamp_(-127, 127) if dtype is INT8 else values).to(torch_type(dtype))
