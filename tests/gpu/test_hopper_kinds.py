"""The Hopper kernel beyond plain 16-bit products, with its configs forced."""

import pytest

import kirigemm as kg

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

from support import hopper_cases, hopper_kinds, sanitizer  # noqa: E402

either_sparsity = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])


def compressed_if(sparse, w):
    pruned = kg.sparse.prune(w) if sparse else w
    return (kg.sparse.compress(pruned) if sparse else w), pruned.double()


@pytest.mark.parametrize("case", hopper_kinds.CASES, ids=str)
def test_every_config_is_exact_on_integers(case):
    configs = case.configs(336, 528)
    crowded = {hopper_cases.crowded(config) for config in configs}
    assert not hopper_kinds.inexact_configs(case, 336, 528, 2116, "rows", configs)
    assert not hopper_kinds.inexact_configs(case, 13, 75, 100, "unaligned", configs)
    assert not hopper_kinds.inexact_configs(case, 400, 592, 328, "columns", crowded, batched=True)
    assert not hopper_kinds.inexact_configs(case, 301, 333, 72, "unaligned", crowded, batched=True)


@pytest.mark.parametrize("case", [case for case in hopper_kinds.CASES if not case.sparse], ids=str)
def test_a_k_that_is_short_of_one_block(case):
    crowded = {hopper_cases.crowded(config) for config in case.configs(336, 528)}
    for m, n, k in [(336, 528, 5), (400, 40, 24), (56, 592, 48)]:
        assert not hopper_kinds.inexact_configs(
            case, m, n, k * 16 // case.problem().kind.x.bits, "rows", crowded, batched=True
        )


@either_sparsity
def test_fp8_sums_keep_fp32_accuracy_unless_told_otherwise(sparse):
    torch.manual_seed(0)
    x, w = (torch.rand(rows, 16384, device="cuda").to(torch.float8_e4m3fn) for rows in (256, 2048))
    w, dense = compressed_if(sparse, w)
    expected = x.double() @ dense.T
    promoted, fast = (
        (kg.linear(x, w, out_dtype=torch.float32, fast_accumulate=fast) / expected - 1).abs().max()
        for fast in (False, True)
    )
    assert promoted < 2**-10 < fast


@either_sparsity
def test_tf32_rounds_its_operands_rather_than_cutting_them(sparse):
    x = torch.zeros(8, 64, device="cuda")
    x[:, 0] = 1 + 2**-10 - 2**-13  # nearer to 1 + 2^-10 than to 1
    w, _ = compressed_if(sparse, x.repeat(8, 1))
    assert kg.linear(x, w, tf32=True).unique().tolist() == [(1 + 2**-10) ** 2]


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu"])
def test_activations_keep_their_relative_accuracy_in_the_negative_tail(name, out_dtype):
    x = torch.linspace(-5.5, 12, 4096, device="cuda").half()[:, None].repeat(1, 8)
    x[:3] = torch.tensor([torch.nan, torch.inf, -6e4])[:, None]
    exact = x[:, :1].double()
    gate = {
        "gelu": torch.special.erfc(-exact / 2**0.5) / 2,
        "gelu_tanh": torch.sigmoid((8 / torch.pi) ** 0.5 * (exact + 0.044715 * exact**3)),
        "silu": torch.sigmoid(exact),
    }[name]
    result = kg.linear(x, torch.full_like(x[:8], 1 / 8), activation=name, out_dtype=out_dtype).double()
    rtol, atol = (2**-11 + 5e-5, 2**-25) if out_dtype is torch.float16 else (1e-5, 0)
    torch.testing.assert_close(result, (exact * gate).expand(-1, 8), rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
@either_sparsity
def test_every_config_without_a_split_gives_the_same_bits(sparse, dtype):
    """Which is what the batch-invariant mode rests on."""
    case, element = hopper_kinds.Case(dtype, sparse), {"bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}[dtype]
    x, w = (torch.randn(rows, 4224, device="cuda").to(element) for rows in (300, 520))
    w, _ = compressed_if(sparse, w)
    first, *others = (kg.linear(x, w, config=config) for config in case.configs(300, 520) if config.split_k == 1)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(("tool", "stride"), [("memcheck", 7), ("synccheck", 7), ("racecheck", 101)])
def test_compute_sanitizer_finds_nothing(tool, stride):
    assert "configs ran" in sanitizer.output_if_clean(tool, hopper_kinds, stride)
