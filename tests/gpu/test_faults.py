"""Faults that other GEMM libraries have had, on a card. test_calls.py and test_hopper.py hold more of them."""

import gc

import pytest

torch = pytest.importorskip("torch")

from support.call_cases import LAYOUTS, assert_product, integers  # noqa: E402
from support.fault_cases import CHECKS  # noqa: E402

import kirigemm as kg  # noqa: E402

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("check", CHECKS)
def test_fault(check):
    check("cuda")


@pytest.mark.parametrize("shift", [0, 1])
def test_views_that_span_more_than_2_to_the_32_elements(shift):
    storage = torch.empty(2**32 + 2**22, device="cuda", dtype=torch.int8)
    far = 2**31 + 16 * 1024 + shift
    x, w = integers(3, 3, 64, dtype=torch.int8), integers(3, 64, dtype=torch.int8, seed=1)
    wanted = (x.int() @ w.int().T).clamp(-128, 127).cuda()
    for strides in ((far, 64, 1), (64, far, 1), (far, 1, 16)):
        x_view = storage.as_strided(x.shape, strides, shift).copy_(x)
        w_view = storage.as_strided(w.shape, (far, 1), 4096 + shift).copy_(w)
        out = storage.as_strided((3, 3, 3), (3, 1, far), 8192).zero_()
        assert (kg.linear(x_view, w_view, out=out) == wanted).all()


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
def test_a_large_copy_keeps_every_element(dtype):
    """The product with the identity is the copy itself, in many tiles with ragged edges."""
    values = torch.randint(-100, 100, (2, 1031, 1033), device="cuda").to(dtype)
    for x in (values, values.mT, values[:, ::2, 1:], values[..., ::3]):
        identity = torch.eye(x.shape[-1], device="cuda").to(dtype)
        assert torch.equal(kg.linear(x, identity, out_dtype=dtype, tf32=True), x)


def test_more_batch_dimensions_than_a_kernel_takes():
    a, b = integers(*[2, 1] * 4, 5, 24, device="cuda"), integers(*[1, 2] * 4, 24, 7, device="cuda")
    assert torch.equal(kg.matmul(a, b), (a.float() @ b.float()).bfloat16())


def test_negative_strides_in_every_argument():
    cupy = pytest.importorskip("cupy")
    shapes = {"x": (2, 15, 72), "w": (40, 72), "bias": (40,), "c": (2, 15, 40), "out": (2, 15, 40)}
    given = {
        name: integers(*shape, device="cuda", dtype=torch.float16, seed=len(name)) for name, shape in shapes.items()
    }
    wanted = (given["x"].float() @ given["w"].float().T + given["bias"] + given["c"]).half()
    kg.linear(**{name: cupy.flip(cupy.from_dlpack(value)) for name, value in given.items()})
    assert torch.equal(given["out"], wanted)


def test_scratch_is_at_most_a_copy_and_graphs_leak_none():
    x, w = (LAYOUTS["shifted"](integers(rows, 1023, device="cuda")) for rows in (64, 96))
    batch, out = x.expand(50, 64, 1023), x.new_empty(50, 64, 96)
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    kg.linear(batch, w, out=out)
    assert 0 < torch.cuda.max_memory_allocated() - before <= (64 + 96) * 1024 * 2
    assert_product(out, batch, w)
    with torch.cuda.stream(torch.cuda.Stream()):
        levels = []
        for _ in range(100):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            kg.linear(batch, w, out=out)
            graph.capture_end()
            levels.append(torch.cuda.memory_allocated())
    assert levels[-1] == levels[2]
