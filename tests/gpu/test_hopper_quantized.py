"""The Hopper kernel on quantised weights, with its configs forced."""

import pytest

import kirigemm as kg
from kirigemm.dtypes import E4M3

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

from support import hopper_cases, hopper_quantized, sanitizer  # noqa: E402
from support.hopper_quantized import CASES, inexact_configs  # noqa: E402


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_config_is_exact_on_integers(case):
    configs = case.configs()
    crowded = {hopper_cases.crowded(config) for config in configs}
    assert not inexact_configs(case, 336, 528, 2144, "rows", configs)
    assert not inexact_configs(case, 1, 75, 100, "unaligned", configs)
    assert not inexact_configs(case, 400, 592, 1328, "columns", crowded, batched=True)
    assert not inexact_configs(case, 301, 333, 272, "columns", crowded)
    assert not inexact_configs(case, 301, 333, 72, "rows", crowded)


@pytest.mark.parametrize("case", [case for case in CASES if case.x is not E4M3], ids=str)
def test_every_code_is_scaled_exactly_and_rounded_once(case):
    w, dense = hopper_quantized.weight(case, (2, 200, 640), small=False, exact=False)
    x, _, _ = hopper_quantized.activations(case, torch.eye(640, device="cuda"))
    expected = dense.float().to(x.dtype).mT

    def is_exact(config):
        product = kg.linear(x, w, config=config)
        assert product.shape == expected.shape
        return product == expected

    assert not hopper_cases.failing(case.configs()[::7], is_exact)


@pytest.mark.parametrize("case", [case for case in CASES if case.stride == 1], ids=str)
def test_every_config_that_keeps_k_whole_gives_the_same_bits(case):
    w, dense = hopper_quantized.weight(case, (520, 4224), small=False, exact=False)
    x, keywords, values = hopper_quantized.activations(
        case, torch.randn(300, 4224, device="cuda").mul(4).round().clamp(-8, 8)
    )
    whole = [config for config in case.configs() if config.split_k == config.warpgroups_k == 1]
    first, *others = (kg.linear(x, w, config=config, **keywords) for config in whole)
    assert all(torch.equal(first, other) for other in others)
    assert bool(((first - values @ dense.T).abs() <= 2**-8 * (values.abs() @ dense.abs().T)).all())


@pytest.mark.parametrize(("tool", "stride"), [("memcheck", 3), ("synccheck", 3), ("racecheck", 41)])
def test_compute_sanitizer_finds_nothing(tool, stride):
    assert "configs ran" in sanitizer.output_if_clean(tool, hopper_quantized, stride)
