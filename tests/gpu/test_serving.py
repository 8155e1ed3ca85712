"""Plans and options, on a card."""

import pytest

torch = pytest.importorskip("torch")

from support.call_cases import LAYOUTS, assert_product, integers  # noqa: E402

import kirigemm as kg  # noqa: E402

pytestmark = pytest.mark.gpu


def test_a_plan_serves_other_operands_and_values_also_in_a_graph():
    def operands(seed):
        x, w, bias = (integers(*shape, device="cuda", seed=seed) for shape in ((15, 73), (40, 73), (40,)))
        return x, w, bias

    x, w, bias = operands(0)
    plan = kg.plan(kg.linear, x, w, bias=bias, alpha=1.0, out_dtype="fp32")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = plan(x, w, bias=bias, alpha=3)
    for seed in (1, 2):
        fresh = operands(seed)
        sums = fresh[0].float() @ fresh[1].float().T
        assert torch.equal(plan(*fresh[:2], bias=fresh[2], alpha=seed), seed * sums + fresh[2])
        for old, new in zip((x, w, bias), fresh, strict=True):
            old.copy_(new)
        graph.replay()
        assert torch.equal(replayed, 3 * sums + bias)


@pytest.mark.parametrize(
    ("dtype", "sparse", "family"),
    [
        (torch.bfloat16, False, None),
        (torch.bfloat16, True, None),
        (torch.float8_e4m3fn, False, None),
        (torch.float32, False, None),
        (torch.bfloat16, False, "portable"),
    ],
)
def test_a_rows_bits_do_not_depend_on_m_in_the_batch_invariant_mode(dtype, sparse, family):
    torch.manual_seed(0)
    x, w = (torch.randn(rows, 8192, device="cuda").to(dtype) for rows in (3000, 384))
    w = kg.sparse.compress(kg.sparse.prune(w)) if sparse else w
    with kg.options(batch_invariant=True, family=family):
        whole = kg.linear(x, w, out_dtype="fp32")
        for first, m in ((0, 1), (0, 16), (0, 257), (1234, 1), (77, 100)):
            assert torch.equal(kg.linear(x[first : first + m], w, out_dtype="fp32"), whole[first : first + m]), m
        assert torch.equal(kg.linear(x.view(3, 1000, -1)[:, :5], w, out_dtype="fp32"), whole.view(3, 1000, -1)[:, :5])


@pytest.mark.parametrize("budget", [1, 7, 64])
def test_the_product_is_the_same_under_an_sm_budget(budget):
    x, w = LAYOUTS["shifted"](integers(700, 520, device="cuda")), integers(900, 520, device="cuda")
    with kg.options(sm_budget=budget):
        assert_product(kg.linear(x, w), x, w)
