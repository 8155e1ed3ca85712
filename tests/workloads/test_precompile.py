"""`kirigemm precompile`."""

import itertools

import numpy as np
import pytest
from support.command import kirigemm
from support.workload_files import KINDS, LLAMA_8B, saved

import kirigemm as kg
from kirigemm import jit
from kirigemm.dispatch import multiply
from kirigemm.dispatch.call import Call, ExpertsCall, GroupedCall
from kirigemm.dispatch.operands import check
from kirigemm.dtypes import BF16, E2M1, E4M3, FP16, INT4, as_dtype
from kirigemm.formats.quantized import Encoding
from kirigemm.lowering import sources
from kirigemm.lowering.steps import Lowering
from kirigemm.settings import Settings


@pytest.fixture
def listed(monkeypatch):
    """Runs the command, and gives the kernels that it would compile."""

    def run(*arguments):
        wanted = set()
        monkeypatch.setattr(jit, "compile_all", lambda found, arch, progress: wanted.update(found) or 0)
        assert kirigemm("precompile", *arguments, "--json").json()["kernels"] == len(wanted)
        return wanted

    return run


def array(*shape, dtype="bf16", shift=0):
    """Never touched, so its pages cost nothing."""
    return np.empty(int(np.prod(shape)) + shift, as_dtype(dtype).numpy)[shift:].reshape(shape)


def serve():
    import torch
    from support import pretend_device

    pretend_device.tensors_on(0)
    w, bias = torch.zeros(72, 100, dtype=torch.float16), torch.zeros(72, dtype=torch.float16)
    with kg.options(compile=False, sm_budget=8, batch_invariant=True):
        for m in (1, 2, 7):
            kg.linear(torch.zeros(m, 100, dtype=torch.float16), w, bias=bias, activation="relu")
        with pytest.raises(kg.errors.UnavailableError):
            kg.linear(torch.zeros(2, 100, dtype=torch.float16), w)


def test_a_server_that_may_not_compile_finds_its_kernels(tmp_path, monkeypatch, fake_gpu):
    monkeypatch.setenv("KIRIGEMM_CACHE_DIR", str(tmp_path))
    options = "--tokens 1-7 --dtype fp16 --bias --activation relu --sm-budget 8 --batch-invariant --gpu h200 --json"
    outcome = kirigemm("precompile", "72x100", *options.split())
    kernels = outcome.json()["kernels"]
    assert outcome.json()["compiled"] == kernels
    assert f"[{kernels}/{kernels}] Compiling for sm_90" in outcome.stderr
    assert kirigemm("precompile", "72x100", *options.split()).json()["compiled"] == 0
    launched = [launch["kernel"] for launch in fake_gpu.python(serve).launches]
    assert (len(launched), len(set(launched))) == (6, kernels)  # rows of 200 bytes are copied first


@pytest.mark.parametrize(("gpu", "family"), [("h200", None), ("h200", "triton"), ("l40s", None), ("mi355x", None)])
def test_a_range_of_tokens_gives_just_the_kernels_of_its_calls(listed, gpu, family):
    counts = [*range(1, 50), 129, 1000, 4096]
    options = ["--tokens", "1-49,129,1000,4096", "--gpu", gpu, "--bias", *["--family", family] * bool(family)]
    found = listed("1000x520", *options, "--dtype", "int8", "--scale-a", "vector", "--scale-b", "tensor")
    called = set()
    for m, shift in itertools.product(counts, (0, 1)):
        x, w = array(m, 520, dtype="int8", shift=shift), array(1000, 520, dtype="int8")
        terms = {"scale_a": array(m, 1, dtype="fp32"), "scale_b": array(1, 1, dtype="fp32"), "bias": array(1000)}
        product = check(Call(x, w, linear=True, **terms)).product
        called |= Lowering(kg.gpu(gpu), settings=Settings(family=family)).steps(product).sources
    assert found == called


@pytest.mark.parametrize("gpu", ["h200", "l40s"])
@pytest.mark.parametrize(
    ("options", "dtype", "encoding"),
    [
        ("nvfp4", "bf16", Encoding(E2M1, E4M3, 16, row_factors=True)),
        ("int4 --group-size 32 --zero-points --reordered", "fp16", Encoding(INT4, FP16, 32, 1, True, reordered=True)),
        ("fp8_block --scale-dtype bf16", "fp8", Encoding(E4M3, BF16, 128, 128)),
    ],
)
def test_quantised_weights_get_the_kernels_of_their_calls(listed, gpu, options, dtype, encoding):
    found = listed("1024x512", "--tokens", "1-20,300,9000", "--gpu", gpu, "--dtype", dtype, "--quant", *options.split())
    w = kg.quant.QuantizedMatrix(np.empty(encoding.sections(1024, 512).size_bytes, np.uint8), (1024, 512), encoding)
    called = set()
    for m, shift in itertools.product([*range(1, 21), 300, 9000], (0, 1)):
        scales = array(4, m + -m % 4, dtype="fp32")[:, :m].T if dtype == "fp8" else None
        product = check(Call(array(m, 512, dtype=dtype, shift=shift), w, scale_a=scales, linear=True)).product
        called |= Lowering(kg.gpu(gpu)).steps(product).sources
    assert called <= found
    assert {source.entry for source in found - called} == ({"quantize_activations"} if dtype == "fp8" else set())


def test_a_config_is_compiled_for_every_count_and_sparse_weights_can_be_compressed(listed, tmp_path):
    found = listed(saved(tmp_path, LLAMA_8B), "--tokens", "1-3,300", "--sparse", "--gpu", "h200")
    for m in (1, 3, 300):
        assert sources.of_problem(kg.Problem(m, 128256, 4096, sparse=True), kg.gpu("h200")) < found
    assert "compress" in {source.entry for source in found}


@pytest.mark.parametrize(("gpu", "kind"), [("h200", "mixtral"), ("h200", "gpt_oss"), ("a100", "mixtral")])
def test_a_configs_experts_get_the_kernels_of_whole_layers(listed, tmp_path, gpu, kind):
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 16, "num_experts_per_tok": 4}
    config = saved(tmp_path, LLAMA_8B | sizes | {"model_type": kind, "head_dim": 64})
    found, counts = listed(config, "--tokens", "1-9,256,257,3000", "--gpu", gpu), (1, 2, 9, 256, 257, 3000)
    weights, keywords = (array(16, 1024, 1024), array(16, 1024, 512)), {"gate": kg.Gate()}
    if kind == "gpt_oss":
        weights = (array(16, 1024, 1024).swapaxes(1, 2), array(16, 512, 1024).swapaxes(1, 2))
        keywords = {"gate": kg.Gate(True, 7), "gate_up_bias": array(16, 1024), "down_bias": array(16, 1024)}
    for tokens in counts:
        routing = np.zeros((tokens, 4), np.int64), array(tokens, 4)
        layer = multiply.check(ExpertsCall(array(tokens, 1024), *weights, *routing, activation="silu", **keywords))
        assert layer.product.steps(Lowering(kg.gpu(gpu))).sources <= found
    if gpu == "h200":
        last = layer.product.steps(Lowering(kg.gpu(gpu))).sources
        assert last <= listed(config, "--tokens", "2,9000", "--gpu", gpu, "--every-tile")


@pytest.mark.parametrize("gpu", ["h200", "mi300x"])
def test_a_shape_with_groups_gets_the_kernels_of_grouped_products(listed, gpu):
    found = listed("512x256", "--groups", "8", "--tokens", "1-9,700", "--gpu", gpu)
    for m, ends in itertools.product((1, 9, 700), (np.zeros(8, np.int32), np.zeros(8, np.int64))):
        product = multiply.check(GroupedCall(array(m, 256), array(8, 512, 256), ends)).product
        assert Lowering(kg.gpu(gpu)).steps(product).sources <= found


def test_every_tile_serves_a_card_that_picks_otherwise(listed):
    arguments, smaller = ("4096x4096", "--tokens", "1,64,500"), kg.gpu("h200", sm_count=40)
    needed = set().union(*(sources.of_problem(kg.Problem(m, 4096, 4096), smaller) for m in (1, 64, 500)))
    assert not needed <= listed(*arguments, "--gpu", "h200")
    assert needed <= listed(*arguments, "--gpu", "h200", "--every-tile")


def test_what_no_kernel_runs_is_named(listed, tmp_path):
    listed(saved(tmp_path, KINDS), "--gpu", "h200")
    skipped = kirigemm("precompile", saved(tmp_path, KINDS), "--gpu", "h200", "--json").json()["skipped"]
    assert [(each["w_dtype"], each["scale_block"]) for each in skipped] == [("awq", 0)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("64x64", "needs --tokens"),
        ("64x64 --tokens 5-1", "rising ranges"),
        ("64x64 --tokens 0", "rising ranges"),
        ("64x64 --tokens 1-2000000000", "limit of 1,048,576"),
        ("64x64 32x32 16x16 --tokens 1-1000000", "limit of 2,000,000"),
        ("1x2x3x4", "MxNxK"),
        ("1x0x3", "empty"),
        ("absent.json", "There is no file"),
        ("1x8x8 --tp 2", "do not apply to a shape"),
        ("1x8x8 --zero-points", "need --quant"),
        ("1x8x8 --quant int3", "Unknown quantised format"),
        ("1x8x8 --scale-a rows", "Unknown form of scale"),
        ("1x8x8 --activation swish", "Unknown activation"),
        ("1x8x8 --family cutlass", "Unknown family"),
        ("1x8x8 --sm-budget 0", "at least 1"),
        ("1x8x8 --dtype fp64", "do not multiply fp64"),
        ("1x8x8 --sparse --gpu mi300x", "dense matrices only"),
    ],
)
def test_refuses_before_compiling(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("KIRIGEMM_CACHE_DIR", str(tmp_path))
    assert cause in kirigemm("precompile", *arguments.split(), "--gpu", "h200").error()
    assert list(tmp_path.iterdir()) == []


def test_it_fails_when_it_can_keep_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("KIRIGEMM_CACHE_DIR", str(saved(tmp_path, "a file") / "cache"))
    outcome = kirigemm("precompile", "1x8x8", "--gpu", "h200")
    assert (outcome.status, "Cannot write" in outcome.stderr) == (1, True)


def test_groups_take_no_c():
    assert "takes no c" in kirigemm("precompile", "16x64x128", "--gpu", "h200", "--groups", "4", "--c").error()
