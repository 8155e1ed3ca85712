"""A metadata register that is overwritten while its wgmma is in flight spoils a few sums, and only now and then.

A tolerance would hide that. So the inputs are small integers, whose sums are exact, and each config runs many times.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kirigemm as kg

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

from support.hopper_cases import failing  # noqa: E402

REPEATS = 20


# The small shapes leave room to split k. The large one gives each CTA several tiles. All have ragged edges.
@pytest.mark.parametrize(("m", "n", "k"), [(24, 520, 4160), (250, 264, 4160), (1000, 9000, 2112)], ids=str)
def test_every_sparse_config_is_exact_every_time(m, n, k):
    generator = torch.Generator("cuda").manual_seed(0)

    def signs(*shape):
        return torch.randint(0, 2, shape, generator=generator, device="cuda").bfloat16() * 2 - 1

    # Random scores mix all six patterns, so that stale metadata is almost never the right metadata.
    x, w = signs(m, k), kg.sparse.prune(signs(n, k), scores=torch.rand(n, k, generator=generator, device="cuda"))
    ws, expected = kg.sparse.compress(w), (x.float() @ w.float().T).bfloat16()
    configs = [choice.config for choice in kg.rank(kg.Problem(m, n, k, sparse=True), top=None)]
    assert configs
    one_per_kernel = {(config.tile_m, config.tile_n): config for config in configs}.values()
    with ThreadPoolExecutor(8) as pool:  # compiling is most of the test's time
        list(pool.map(lambda config: kg.linear(x, ws, config=config), one_per_kernel))
    outs = torch.empty(REPEATS, m, n, dtype=x.dtype, device="cuda")

    def is_exact(config):
        outs.fill_(float("nan"))
        for out in outs:
            kg.linear(x, ws, out=out, config=config)
        return outs == expected

    assert not failing(configs, is_exact)
