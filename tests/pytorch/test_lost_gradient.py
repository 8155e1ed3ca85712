"""A weight that requires grad gets none through its compressed or quantised copy, and the backward pass says so."""

import weakref

import pytest
import torch
from torch import nn

import kirigemm as kg
from kirigemm.errors import UnsupportedError

each_encoding = pytest.mark.parametrize(
    "encode",
    [lambda w: kg.sparse.compress(kg.sparse.prune(w)), lambda w: kg.quant.quantize(w, "int8")],
    ids=["sparse", "quantised"],
)


def trainable(*shape):
    return nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16())


def assert_backward_raises(y):
    with pytest.raises(UnsupportedError, match=r"gradient would be lost.*w\.detach\(\)"):
        y.sum().backward()


@each_encoding
def test_backward_raises_unless_the_weight_was_detached(encode):
    w, x = trainable(64, 64), trainable(3, 64)
    with torch.no_grad():
        unrecorded = encode(w)
    for multiply in (
        lambda matrix: kg.linear(x, matrix).mul_(2),
        lambda matrix: kg.linear(x.detach(), matrix, bias=x[0], activation="relu"),
        lambda matrix: kg.matmul(x, matrix.T),
        lambda matrix: kg.matmul(matrix.to("cpu"), x.T),
        torch.autocast("cpu", torch.bfloat16)(lambda matrix: kg.linear(x.float(), matrix)),
    ):
        y = multiply(encode(w))
        assert_backward_raises(y)
        assert x.grad is None
        for frozen in (encode(w.detach()), unrecorded):
            assert torch.equal(multiply(frozen), y)
            assert torch.autograd.grad(multiply(frozen).sum(), x)[0].any()


@each_encoding
def test_inference_is_as_with_a_detached_weight_and_does_not_keep_it(encode):
    w, x = trainable(64, 64), trainable(3, 64).detach()
    matrix, wanted, reference = encode(w), kg.linear(x, encode(w.detach())), weakref.ref(w)
    del w
    assert reference() is None
    for y in (kg.linear(x, matrix), kg.linear(x, matrix, out=torch.empty_like(x))):
        assert not y.requires_grad
        assert torch.equal(y, wanted)


@each_encoding
def test_the_optimizer_raises_where_no_backward_pass_reaches_the_product(encode):
    w, head, x = trainable(64, 64), trainable(64), trainable(3, 64).detach()
    optimizer = torch.optim.SGD([w, head], lr=1e-3)

    def step(weight):
        optimizer.zero_grad()
        optimizer.step(lambda: (kg.linear(x, weight()) @ head).sum().backward())

    for weight in (lambda: encode(w), lambda: encode(2 * w.T)):
        with pytest.raises(UnsupportedError, match="gradient would be lost"):
            step(weight)
    encode(w)  # as for an export in the middle of training
    step(lambda: w)
    assert w.grad.any()
    step(lambda: encode(w.detach()))
    assert w.grad is None


@each_encoding
def test_a_compiled_product_raises_only_in_its_backward_pass(encode):
    matrix, x = encode(trainable(64, 64)), trainable(3, 64)
    y = torch.compile(lambda x: kg.matmul(x, matrix.T), backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(y, kg.linear(x, matrix))
    assert_backward_raises(y)


def test_matrices_that_are_put_together_or_taken_apart_raise_too():
    w = trainable(64, 64)
    pair = [kg.quant.quantize(w.detach(), "int8"), kg.quant.quantize(w, "int8")]
    for matrix in (kg.quant.stack(pair)[1], kg.quant.concatenate(pair).split()[1]):
        assert_backward_raises(kg.linear(trainable(3, 64), matrix))
