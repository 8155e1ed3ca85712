"""What `precompile` lists for an H200 is held against the calls that real layers make, at their real sizes."""

import os
import random

import pytest
import torch
from support.models import logits, tokens
from support.moe_models import hollow, small

import kirigemm as kg
import kirigemm.torch as kgt
from kirigemm import jit
from kirigemm.dispatch import multiply
from kirigemm.dtypes import BF16
from kirigemm.errors import UnavailableError
from kirigemm.kernels.quantize.launches import expand, scale_pitch
from kirigemm.kernels.sparsify import launches as sparse_launches
from kirigemm.lowering.experts import ExpertLayer
from kirigemm.lowering.steps import Lowering
from kirigemm.torch import _finishing, _quantized

SOME = [
    1,
    2,
    64,
    65,
    8192,
    *(length for most in (1100, 8192) for length in random.Random(0).sample(range(1, most), 15)),
]
LENGTHS = range(1, 8193) if os.environ.get("KIRIGEMM_TEST_EVERY_LENGTH") else SOME  # which takes minutes
QWEN = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def unwritten_activations(x):
    rows, groups = x.shape[:-1].numel(), x.shape[-1] // 128
    scales = torch.empty(groups, scale_pitch(rows)).T[:rows].unflatten(0, x.shape[:-1])
    return torch.empty_like(x, dtype=torch.float8_e4m3fn), scales


@pytest.mark.parametrize(
    ("kind", "format", "sizes"),
    [
        ("llama", "int4", LLAMA),
        ("qwen3_moe", "fp8_block", QWEN),
        ("qwen3_moe", None, QWEN | {"hidden_act": "mish", "num_experts": 16, "vocab_size": 50257}),
        ("gpt_oss", None, {"hidden_size": 2880, "intermediate_size": 2880, "num_experts_per_tok": 4}),
    ],
    ids=["int4", "block FP8 experts", "own gate", "gpt-oss"],
)
def test_no_length_needs_a_kernel_that_was_not_listed(kind, format, sizes, monkeypatch):
    model, listed, needed, lowering = hollow(kind, format, **sizes), set(), set(), Lowering(kg.gpu("h200"))
    monkeypatch.setattr(jit, "compile_all", lambda sources, arch, show: listed.update(sources) or 0)
    kgt.precompile(model, "h200")

    def only_lowered(checked, launches):
        work = checked.product
        needed.update((work.steps(lowering) if isinstance(work, ExpertLayer) else lowering.steps(work)).sources)
        return torch.empty(checked.shape, dtype=torch.bfloat16)

    monkeypatch.setattr(multiply, "execute", only_lowered)
    monkeypatch.setattr(_quantized, "_multiplies_fp8", lambda device: True)
    monkeypatch.setattr(_quantized, "quantize_activations", unwritten_activations)
    linear = {module.weight.shape: module for module in model.modules() if isinstance(module, torch.nn.Linear)}
    experts = getattr(model.model.layers[0].mlp, "experts", None)
    with torch.inference_mode():
        for length in LENGTHS:
            for layer in linear.values():
                layer(torch.empty(1, length, layer.in_features, dtype=torch.bfloat16))
            if experts and (length < 300 or "hidden_act" not in sizes):  # whose gate really runs
                ids = torch.zeros(length, model.config.num_experts_per_tok, dtype=torch.int64)
                experts(torch.empty(length, model.config.hidden_size, dtype=torch.bfloat16), ids, ids.bfloat16())
    assert len(needed) > 10
    assert [source.entry for source in needed - listed] == []


@pytest.mark.parametrize("format", [None, "int4", "2:4"])
def test_inputs_that_lie_transposed_and_weights_that_the_model_reads_need_no_other_kernel(format, monkeypatch):
    model, listed, needed, lowering = small("mamba", torch.bfloat16), set(), set(), Lowering(kg.gpu("h200"))
    if format == "2:4":
        kgt.sparsify(model, "magnitude", progress=False)
    elif format:
        kgt.quantize(model, format, progress=False)
    kgt.accelerate(model)
    monkeypatch.setattr(jit, "compile_all", lambda sources, arch, show: listed.update(sources) or 0)
    kgt.precompile(model, "h200")

    def only_lowered(checked, launches):
        needed.update(lowering.steps(checked.product).sources)
        return torch.zeros(checked.shape, dtype=torch.bfloat16)

    monkeypatch.setattr(multiply, "execute", only_lowered)
    for shape in [(1, 1), (1, 7), (1, 16), (3, 5)]:
        logits(model, tokens(*shape))
    if format:
        matrix = model.backbone.layers[0].mixer.dt_proj.matrix
        n, k = matrix.shape
        sparse = format == "2:4" and sparse_launches.expand(sparse_launches.WeightShape(n, k), "bfloat16")
        needed.add((sparse or expand(matrix.encoding, n, k, BF16, k)).source)
    assert len(needed) > 1
    assert [source.entry for source in needed - listed] == []


def test_a_config_may_list_top_k_for_each_layer(monkeypatch):
    listed = []
    monkeypatch.setattr(jit, "compile_all", lambda sources, arch, show: listed.append(sources) or 0)
    model = hollow("hunyuan_v1_moe", None, num_experts=4, head_dim=32)
    for model.config.moe_topk in (2, [2]):
        kgt.precompile(model, "h200")
    assert listed[0] == listed[1] != set()


def test_a_model_on_the_cpu_compiles_nothing_and_a_failure_leaves_it_converted(monkeypatch):
    model = small("mixtral")
    kgt.accelerate(model)
    assert kgt.precompile(model) == 0

    def fail(model):
        raise UnavailableError("Cannot write to the cache.")

    monkeypatch.setattr(_finishing, "compile_kernels", fail)
    with pytest.warns(UserWarning, match="Cannot write"):
        assert kgt.accelerate(small("mixtral")).share > 0.99
    kgt.accelerate(small("mixtral"), precompile=False)
