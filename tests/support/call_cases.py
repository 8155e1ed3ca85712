"""Operands for tests of the multiplies: small integers, which compare exactly, in many layouts."""

import dataclasses
import math

import torch

import kirigemm as kg
from kirigemm.dtypes import as_dtype

NAN = math.nan


def integers(*shape, device="cpu", dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randint(-2, 3, shape, generator=generator).to(device, dtype)


def sparse_pair(n, k, device="cpu", dtype=torch.bfloat16):
    """A 2:4 weight and its compressed form, both made on the host."""
    bits = integers(n, k, dtype=dtype, seed=1).view(torch.int16).numpy()
    pruned = kg.sparse.prune(bits.view(as_dtype(dtype).numpy))
    compressed = kg.sparse.compress(pruned)
    data = torch.from_numpy(compressed.data).to(device, copy=True)
    return torch.from_numpy(pruned.view("int16")).view(dtype).to(device), dataclasses.replace(compressed, data=data)


def expected(x, w):
    """`x @ w.T`, on the host. fp32 sums these integers exactly, so one rounding gives the kernel's bits."""
    return torch.nn.functional.linear(x.detach().cpu().float(), w.detach().cpu().float()).to(x.dtype)


def assert_product(y, x, w):
    torch.testing.assert_close(y.cpu(), expected(x, w), rtol=0, atol=0)


def inside_nan(values, strides, offset=0):
    extent = offset + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True)) + 1
    buffer = values.new_full((extent + 64,), NAN)
    return buffer.as_strided(values.shape, strides, offset).copy_(values)


def strides_in(shape, order, gap=0, step=1):
    """Dense in `order`, innermost first, with `gap` elements after each innermost line."""
    strides, stride = [0] * len(shape), step
    for place, axis in enumerate(order):
        strides[axis] = stride
        stride = stride * shape[axis] + (gap if place == 0 else 0)
    return strides


def _row_major(values):
    return list(reversed(range(values.dim())))


# Each gives the same values as a view inside a buffer of NaN.
LAYOUTS = {
    "contiguous": lambda t: inside_nan(t, strides_in(t.shape, _row_major(t))),
    "shifted": lambda t: inside_nan(t, strides_in(t.shape, _row_major(t)), offset=1),
    "padded rows": lambda t: inside_nan(t, strides_in(t.shape, _row_major(t), gap=8), offset=8),
    "odd rows": lambda t: inside_nan(t, strides_in(t.shape, _row_major(t), gap=3)),
    "every other column": lambda t: inside_nan(t, strides_in(t.shape, _row_major(t), step=2)),
    "column major": lambda t: inside_nan(t, strides_in(t.shape, range(t.dim()))),
    "swapped batch": lambda t: inside_nan(t, strides_in(t.shape, [t.dim() - 1, *range(t.dim() - 1)])),
}


def assert_only_view_written(view):
    """Every element of a `LAYOUTS` buffer outside the view is still NaN."""
    whole = view.new_empty(0).set_(view.untyped_storage())
    assert int((~whole.isnan()).sum()) == view.numel()


def check_layout(layout, device, dtype=torch.bfloat16):
    """Lays out each operand in turn. Every call is made twice, cold and warm, right after one on plain operands."""
    x, w = integers(3, 5, 72, device=device, dtype=dtype), integers(40, 72, device=device, dtype=dtype)
    pruned, ws = sparse_pair(40, 72, device, dtype)
    arrange = LAYOUTS[layout]
    for weight, dense in ((w, w), (arrange(w), w), (ws, pruned)):
        for _ in range(2):
            assert_product(kg.linear(x, weight), x, dense)
            y = kg.linear(arrange(x), weight)
            assert y.is_contiguous()
            assert_product(y, x, dense)
            out = arrange(torch.full_like(y, NAN))
            assert kg.linear(x, weight, out=out) is out
            assert_product(out, x, dense)
            assert_only_view_written(out)
    for _ in range(2):
        assert_product(kg.matmul(x, arrange(w.T)), x, w)
        out = arrange(x.new_full((40, 5), NAN))
        assert_product(kg.matmul(ws, arrange(x[0].T), out=out), pruned, x[0])
        assert_only_view_written(out)


def check_ranks(device):
    """Vectors, expanded rows, and a sparse matrix in each place that it can take."""
    x, w = integers(16, 72, device=device), integers(40, 72, device=device)
    pruned, ws = sparse_pair(40, 72, device)
    for _ in range(2):
        assert_product(kg.linear(x[0], w), x[0], w)
        assert_product(kg.linear(x, w[0]), x, w[0])
        assert_product(kg.matmul(x[0], w[0]), x[0], w[0])
        assert_product(kg.matmul(x[0], w.T), x[0], w)
        assert_product(kg.linear(x[:1].expand(7, 72), w), x[:1].expand(7, 72), w)
        assert_product(kg.linear(x[0], ws), x[0], pruned)
        assert_product(kg.matmul(x, ws.T), x, pruned)
        assert_product(kg.matmul(ws, x[0]), pruned, x[0])
        for y in (kg.matmul(ws, x.T), kg.matmul(ws, x.T.contiguous()), kg.linear(ws, x)):
            assert y.is_contiguous()
            assert_product(y, pruned, x)


def check_empty_sizes(device):
    for _ in range(2):
        for x_shape, n in (((0, 30), 40), ((5, 32), 0), ((2, 0, 64), 8), ((0, 0), 0), ((3, 0), 5)):
            x, w = integers(*x_shape, device=device), integers(n, x_shape[-1], device=device)
            assert_product(kg.linear(x, w), x, w)
            pruned, ws = sparse_pair(n, x_shape[-1], device)
            assert_product(kg.linear(x, ws), x, pruned)
        for arrange in LAYOUTS.values():
            out = arrange(torch.full((2, 4, 8), NAN, device=device, dtype=torch.bfloat16))
            kg.linear(integers(2, 4, 0, device=device), integers(8, 0, device=device), out=out)
            assert not out.any()
            assert_only_view_written(out)


class Foreign:
    """An array of some other library: it offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
