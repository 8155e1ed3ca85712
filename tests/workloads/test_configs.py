"""Hugging Face configs."""

import collections
import csv

import pytest
from support.workload_files import LLAMA_8B, public, saved, sizes

from kirigemm.errors import InputError
from kirigemm.workloads import read

_FIELDS = ("model_type", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads",
           "num_hidden_layers", "vocab_size", "head_dim")  # fmt: skip


def config(*values, **more):
    return dict(zip(_FIELDS, values, strict=False)) | more


MIXTURE = config("qwen3_moe", 2048, 6144, 32, 4, 48, 151936, 128, num_experts=128, num_experts_per_tok=8,
                 moe_intermediate_size=768)  # fmt: skip
MODELS = {
    "Qwen3-32B": "Qwen--Qwen3-32B_config.json",
    "DeepSeek-V3": "deepseek-ai--DeepSeek-V3_config.json",
    "GPT-2": "gpt2_config.json",
    "Llama-3.1-8B": LLAMA_8B,
    "Qwen2.5-7B": config("qwen2", 3584, 18944, 28, 4, 28, 152064),
    "Qwen3-30B-A3B": MIXTURE,
    "gpt-oss-20b": config("gpt_oss", 2880, 2880, 64, 8, 24, 201088, 64, num_local_experts=32, num_experts_per_tok=4),
    "Gemma-4-31B": config("gemma4_text", 5376, 21504, 32, 16, 60, 262144, 256, global_head_dim=512,
                          attention_k_eq_v=True, num_global_key_value_heads=4,
                          layer_types=["sliding_attention"] * 50 + ["full_attention"] * 10),
    "BERT-base": config("bert", 768, 3072, 12, 12, 12, 30522, architectures=["BertForMaskedLM"]),
    "ViT-B/16": config("vit", 768, 3072, 12, 12, 12, patch_size=16, image_size=224,
                       id2label=dict.fromkeys(range(1000))),
    "Whisper-small": config("whisper", d_model=768, vocab_size=51865, max_source_positions=1500, encoder_layers=12,
                            decoder_layers=12, encoder_attention_heads=12, decoder_attention_heads=12,
                            encoder_ffn_dim=3072, decoder_ffn_dim=3072),
}  # fmt: skip


@pytest.mark.parametrize("model", MODELS)
def test_a_config_gives_the_models_published_weights(tmp_path, model):
    fields = MODELS[model]
    path = public(f"shape-files/hf_config/{fields}") if isinstance(fields, str) else saved(tmp_path, fields)
    expected, found = collections.Counter(), collections.Counter()
    for row in csv.DictReader(public("model-shapes.csv").read_text().splitlines()):
        if row["model"] == model:
            expected[int(row["N"]), int(row["K"])] += int(row["count"])
    for _, n, k, count in sizes(path, tokens=4096, fused=False):  # enough tokens to reach every expert
        found[n, k] += count
    assert found == expected


def test_gemma4_with_experts_has_about_26_billion_weights():
    path = public("shape-files/hf_config/google--gemma-4-26B-A4B_config.json")
    assert 25e9 < sum(n * k * count for _, n, k, count in sizes(path, tokens=4096)) < 26e9


def test_tensor_parallelism_splits_the_fused_layers_and_repeats_scarce_kv_heads(tmp_path):
    assert sizes(saved(tmp_path, LLAMA_8B), tokens=5, tp=16) == [
        (5, 512, 4096, 32), (5, 4096, 256, 32), (5, 1792, 4096, 32), (5, 4096, 896, 32), (5, 8016, 4096, 1)
    ]  # fmt: skip


@pytest.mark.parametrize("tokens", [1, 2, 37, 5000])
def test_the_experts_share_exactly_the_routed_rows(tmp_path, tokens):
    downs = [(m, count) for m, n, k, count in sizes(saved(tmp_path, MIXTURE), tokens=tokens) if (n, k) == (2048, 768)]
    assert sum(m * count for m, count in downs) == 48 * 8 * tokens
    assert 48 * 8 <= sum(count for _, count in downs) <= 48 * 128


def test_batched_experts_do_the_same_work_in_two_calls_a_layer(tmp_path):
    apart, batched = (read(saved(tmp_path, MIXTURE), tokens=37, batch_experts=each).counts for each in (False, True))
    assert sum(g.flops * count for g, count in apart.items()) == sum(g.flops * count for g, count in batched.items())
    assert [count for gemm, count in batched.items() if (gemm.n, gemm.k) == (2048, 768)] == [48, 48]


def test_block_scales_are_kept_for_the_quantized_layers(tmp_path):
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 64]}
    workload = read(saved(tmp_path, LLAMA_8B | {"quantization_config": quantization}), tokens=1)
    assert [(gemm.dtype, gemm.scale_block) for gemm in workload.counts] == [("fp8", 64)] * 4 + [("bf16", 0)]


def test_quantized_weights_keep_their_type(tmp_path):
    workload = read(saved(tmp_path, LLAMA_8B | {"quantization_config": {"quant_method": "awq"}}), tokens=1)
    assert [gemm.w_dtype for gemm in workload.counts] == ["awq"] * 4 + ["bf16"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {}, "Pass --tokens"),
        ({}, {"tokens": 0}, "tokens must be from 1"),
        ({}, {"tokens": 1, "tp": 3}, "--tp 3 does not divide the number of attention heads"),
        ({}, {"tokens": 1, "order": "row"}, "--order is for a list"),
        ({"model_type": "mamba"}, {"tokens": 1}, "Unknown model_type 'mamba'"),
        ({"hidden_size": None}, {"tokens": 1}, "hidden_size is missing"),
        ({"num_attention_heads": 0}, {"tokens": 1}, "at least 1"),
        ({"num_hidden_layers": 10**12}, {"tokens": 1}, "past the limit"),
    ],
)
def test_refusals(tmp_path, change, options, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, LLAMA_8B | change), **options)
