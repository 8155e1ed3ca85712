"""Every config of the Hopper kernel, forced: a rarely chosen one must be as right as a favourite."""

import dataclasses

import pytest

import kirigemm as kg

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

from support import hopper_cases as cases  # noqa: E402
from support import sanitizer  # noqa: E402

either_sparsity = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request, sparse):
    cases.compile_menu(sparse, request.param)
    return request.param


@either_sparsity
@pytest.mark.parametrize("layout", cases.OUT_LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 128, 1), (13, 75, 96), (328, 520, 2116), (512, 512, 512)], ids=str)
def test_every_config_is_exact_on_integers(shape, layout, sparse, dtype):
    configs = cases.every_config(*shape[:2], sparse)
    assert not cases.inexact_configs(*shape, sparse, dtype, layout, configs)


# With the short k, a tile's stores are still pending when the next tile is finished.
@either_sparsity
@pytest.mark.parametrize("layout", cases.OUT_LAYOUTS)
@pytest.mark.parametrize("k", [72, 1224])
def test_every_config_is_exact_over_many_tiles(k, layout, sparse, dtype):
    configs = {cases.crowded(config) for config in cases.every_config(776, 1096, sparse)}
    assert not cases.inexact_configs(776, 1096, k, sparse, dtype, layout, configs)


@either_sparsity
def test_every_config_is_within_rounding_of_float64_and_repeats_its_bits(sparse, dtype):
    m, n, k = 1000, 2600, 2120
    x, w, dense = cases.operands(m, n, k, sparse, dtype, integers=False)
    expected = x.double() @ dense.double().T
    # Half a unit in the output's last place, and a few of fp32's on the sum of the magnitudes.
    bound = torch.finfo(dtype).eps / 2 * expected.abs() + 2**-19 * (x.double().abs() @ dense.double().abs().T)
    output = cases.GuardedOutput(m, n, dtype, "rows")

    def is_near_and_repeats(config):
        product = output.multiply(x, w, config)
        return ((product.double() - expected).abs() <= bound) & (output.multiply(x, w, config) == product)

    assert not cases.failing(cases.every_config(m, n, sparse), is_near_and_repeats)


@either_sparsity
def test_split_k_sums_in_fp32(sparse):
    x = torch.zeros(1, 8192, dtype=torch.bfloat16, device="cuda")
    x[0, 0], x[0, 1], x[0, -1] = 256, 1, -256  # 257 is not a bf16 number
    w = torch.ones(64, 8192, dtype=torch.bfloat16, device="cuda")
    if sparse:
        w[:, 2::8] = w[:, 3::8] = w[:, 4::8] = w[:, 5::8] = 0
        w = kg.sparse.compress(w)
    config = kg.select(kg.Problem(1, 64, 8192, sparse=sparse)).config
    for split_k in range(1, 17):
        product = kg.linear(x, w, config=dataclasses.replace(config, split_k=split_k))
        assert product.flatten().tolist() == [1] * 64, split_k


@either_sparsity
@pytest.mark.parametrize("n", [128256, 128257], ids=["aligned", "unaligned"])
def test_an_output_of_more_than_2_to_the_31_elements(n, sparse):
    x = torch.ones(17000, 16, dtype=torch.bfloat16, device="cuda")
    w = torch.ones(n, 16, dtype=torch.bfloat16, device="cuda")
    out = torch.zeros(17000, n, dtype=torch.bfloat16, device="cuda")
    kg.linear(x, kg.sparse.compress(kg.sparse.prune(w)) if sparse else w, out=out)
    assert [float(extreme) for extreme in out.aminmax()] == [8 if sparse else 16] * 2


def test_an_input_of_more_than_2_to_the_32_elements():
    w = torch.zeros(66000, 66000, dtype=torch.bfloat16, device="cuda")
    w[:, -1] = torch.arange(66000, device="cuda") % 251
    assert torch.equal(kg.linear(torch.ones_like(w[0]), w), w[:, -1])


def test_a_kernel_that_starts_early_reads_the_weights_that_the_last_one_wrote():
    size = 2048
    shift = torch.eye(size, dtype=torch.bfloat16, device="cuda").roll(1, 0)
    x = torch.randint(-99, 100, (size, size), device="cuda").bfloat16()
    buffers, probes = [x.clone(), torch.empty_like(x)], torch.empty(50, 16, size, dtype=x.dtype, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step, probe in enumerate(probes):
            weights = kg.linear(buffers[step % 2], shift, out=buffers[1 - step % 2])
            kg.linear(shift[1:17], weights, out=probe)
    graph.replay()
    for step, probe in enumerate(probes):
        assert torch.equal(probe, x.roll(step + 1, 1)[:, :16].T), step


# racecheck takes a good part of a second over each launch, so it gets a sample of the configs.
@pytest.mark.parametrize(("tool", "stride"), [("memcheck", 1), ("synccheck", 1), ("racecheck", 13)])
def test_compute_sanitizer_finds_nothing(tool, stride):
    for sparse in (False, True):
        cases.compile_menu(sparse, "bf16")
    assert sanitizer.output_if_clean(tool, cases, stride).count("configs ran") == 2
