"""`from_pretrained` and `save_pretrained`, against transformers and compressed-tensors."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import models, quantized_files
from support.manual import blocks
from support.models import distance, logits
from support.moe_models import ARCHITECTURES, expanded, quantized, small
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

import kirigemm.torch as kgt
from kirigemm.errors import FormatError, InputError, UnsupportedError
from kirigemm.torch import _filling, _survey


def loaded(folder, **options):
    return kgt.from_pretrained(folder, "cpu", progress=False, **options)


def share_quantized(model):
    layers = kgt.accelerate(model).layers
    return sum(each.weights for each in layers if each.outcome == "quantized") / sum(each.weights for each in layers)


def edit(folder, tensors=None, **config):
    """Changes a checkpoint's config, and its tensors if a function of them is given."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if tensors:
        state = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        save_file(tensors(state), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("kind", [*ARCHITECTURES, "gpt2"])
def test_a_dense_checkpoint_in_shards_loads_generates_and_is_saved_as_it_was(kind, tmp_path):
    stock = models.gpt2() if kind == "gpt2" else small(kind)
    stock.generation_config.max_new_tokens = 3
    stock.save_pretrained(tmp_path / "in", max_shard_size="100KB")
    model = loaded(tmp_path / "in")
    assert type(model) is type(stock)
    assert len([*model.parameters()]) == len([*stock.parameters()])
    assert distance(logits(model), logits(stock)) < 1e-5
    assert torch.equal(model.generate(models.tokens(1, 4)), stock.generate(models.tokens(1, 4)))
    model.save_pretrained(tmp_path / "out")
    before = {name: each for file in (tmp_path / "in").glob("*.safetensors") for name, each in load_file(file).items()}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "format", "share"),
    [
        *(("qwen3_moe", format, 0.97) for format in ("int4", "fp8_block")),
        *(("llama", format, 0.89) for format in ("int8", "fp8", "mxfp4", "nvfp4")),
        ("mixtral", "fp8_block", 0.95),
        ("deepseek_v3", "int4", 0.96),
        ("llama4_text", "int4", 0.95),
        ("gpt_oss", "int4", 0.23),  # no standard holds these three's experts or Conv1D, so those are written dense
        ("granitemoe", "fp8_block", 0.23),
        ("gpt2", "int4", 0),
    ],
)
def test_what_save_pretrained_writes_is_read_here_and_by_transformers(kind, format, share, tmp_path):
    model = quantized(models.gpt2().bfloat16() if kind == "gpt2" else small(kind, torch.bfloat16), format)
    model.save_pretrained(tmp_path)
    ours = loaded(tmp_path)
    assert share_quantized(ours) == pytest.approx(share, abs=0.011)
    torch.testing.assert_close(
        *(dict(each.state_dict()) for each in (expanded(ours), expanded(model))), rtol=0, atol=0, check_dtype=False
    )
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert distance(logits(theirs), logits(expanded(model))) < (0.03 if format == "nvfp4" else 1e-2)


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small("mixtral", torch.bfloat16).save_pretrained("dense")
    (example,) = blocks("models.md", "python")
    exec(example.replace('"cuda"', '"cpu"'), {"name_or_folder": "dense", "prompt": models.tokens(1, 4)})
    assert share_quantized(loaded("int4-model")) > 0.9


def test_gpt_oss_has_its_own_form_of_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = quantized(small("gpt_oss", torch.bfloat16), "mxfp4", exclude="*.self_attn.*")
    model.save_pretrained(tmp_path / "first")
    loaded(tmp_path / "first").save_pretrained(tmp_path)
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.experts.gate_up_proj"
    theirs = convert_moe_packed_tensors(tensors[name + "_blocks"], tensors[name + "_scales"])
    assert torch.equal(theirs, model.state_dict()[name])
    kgt.accelerate(model)
    assert torch.equal(logits(loaded(tmp_path)), logits(model))


def test_mixed_formats_an_untied_head_and_a_decompressed_model_are_saved_truly(tmp_path):
    model = quantized(small("llama", tie_word_embeddings=True), "int8", include="lm_head", exclude="*.mlp.*")
    quantized(model, "int4", group_size=32, zero_points=True, exclude="*.up_proj")
    for step in (lambda model: None, kgt.decompress):
        step(model)
        model.save_pretrained(tmp_path)
        for each in (loaded(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)):
            assert distance(logits(each), logits(model)) < 1e-5
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    quantized(quantized(model, "int4", exclude="*.mlp.*"), "fp8_block")
    with pytest.raises(UnsupportedError, match="No standard checkpoint"):
        model.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_a_quantised_model_saves_the_state_that_it_is_given(tmp_path):
    model, other = quantized(small("llama"), "int8"), small("llama")
    changed = {key: -other.state_dict()[key] for key in ("model.norm.weight", "model.layers.0.mlp.up_proj.weight")}
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | changed)
    expected = expanded(model)
    expected.load_state_dict(changed, strict=False)
    for each in (loaded(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert distance(logits(each), logits(expected)) < 1e-5
    assert share_quantized(loaded(tmp_path)) == pytest.approx(0.77, abs=0.01)


def test_a_decompressed_model_saves_the_state_that_it_is_given(tmp_path):
    model, other = quantized(small("mixtral"), "int8"), small("mixtral")
    model.save_pretrained(tmp_path)
    kgt.decompress(model)
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert EXPERT + "weight" in load_file(tmp_path / "model.safetensors")
    assert distance(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(other)) < 1e-5


def test_saving_leaves_another_model_with_the_same_config_dense(tmp_path):
    model = small("llama")
    other = type(model)(model.config)
    quantized(model, "int4").save_pretrained(tmp_path / "quantised")
    assert model.model.layers[0].mlp.config is model.config
    other.save_pretrained(tmp_path)
    assert distance(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(other)) < 1e-5


def test_transformers_finds_the_experts_format_among_several(tmp_path):
    model = small("qwen3_moe", num_hidden_layers=2, mlp_only_layers=[0], num_experts=2)  # most layers are no expert's
    quantized(quantized(model, "int8", exclude="*.experts"), "int4").save_pretrained(tmp_path)
    assert distance(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "format", "share"),
    [("mixtral", "int4", 0.96), ("mixtral", "fp8_block", 0.17), ("llama", "fp8_block", 0.43)],
)
def test_transformers_reads_sides_that_are_no_multiple_of_128(kind, format, share, tmp_path):
    model = quantized(small(kind, intermediate_size=192), format)
    model.save_pretrained(tmp_path)
    assert distance(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 1e-5
    assert share_quantized(loaded(tmp_path)) == pytest.approx(share, abs=0.011)


def test_the_weights_that_rwkv_rescales_as_it_runs_stay_dense(tmp_path, monkeypatch):
    def rwkv():
        return small("rwkv", num_hidden_layers=2, rescale_every=1)

    assert distance(*map(logits, models.sparsified(rwkv()))) < 1e-5
    model = quantized(rwkv(), "int8")
    model.save_pretrained(tmp_path)
    assert distance(logits(loaded(tmp_path)), logits(model)) < 1e-5
    with monkeypatch.context() as patch:  # as another tool would quantise it
        patch.setattr(_survey, "_REWRITTEN", {})
        model = quantized(rwkv(), "int8")
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="so they are dense"):
        assert distance(logits(loaded(tmp_path)), logits(expanded(model))) < 1e-5


@pytest.mark.skipif(_filling._malloc_trim is None, reason="needs glibc")
def test_the_largest_weights_load_first_and_freed_memory_goes_back_after_each(tmp_path, monkeypatch):
    quantized(small("mixtral"), "nvfp4").save_pretrained(tmp_path)
    events, load = [], _filling._Filling.load
    monkeypatch.setattr(_filling, "_malloc_trim", lambda pad: events.append("trim"))
    monkeypatch.setattr(
        _filling._Filling, "load", lambda self, key, *rest: load(self, key, *rest) or events.append(key)
    )
    loaded(tmp_path)
    loads = [index for index, event in enumerate(events) if event != "trim"]
    assert events[loads[0]].endswith("gate_up_proj")
    assert {events[index + 1] for index in loads} == {"trim"}


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "FP8_BLOCK", "FP8", "NVFP4A16", "MXFP4A16"])
def test_a_model_that_compressed_tensors_saves_gives_its_logits(preset, tmp_path):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = small("llama", torch.bfloat16), quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*k_proj"])
    quantization.apply_quantization_config(model.requires_grad_(False), config)
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        rows, groups = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        blocks, factor = layer.weight.reshape(rows, 128 // rows, groups, -1), None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = factor = generate_gparam(blocks.min(), blocks.max())
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, factor)
        for name, value in zip(("weight_scale", "weight_zero_point", "input_scale"), (*found, 0.02), strict=True):
            if (held := getattr(layer, name, None)) is not None:
                held.copy_(torch.as_tensor(value).reshape(held.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    ours = loaded(tmp_path)
    assert share_quantized(ours) == pytest.approx(0.77, abs=0.01)
    # On the CPU their FP8 layers round the inputs, and ours do not.
    assert distance(logits(ours), logits(AutoModelForCausalLM.from_pretrained(tmp_path))) < 0.02 + 0.06 * (
        "8" in preset[:3]
    )


@pytest.mark.parametrize("writer", [name for name in quantized_files.WRITERS if name != "gpt-oss"])
def test_each_format_loads_with_its_values_and_is_saved_bit_for_bit(writer, tmp_path):
    small("mixtral").save_pretrained(tmp_path)
    values, config = {}, quantized_files.layer(writer, 128, 128)[1]

    def rounded(state):
        for seed, name in enumerate(name for name in sorted(state) if re.search(r"(q_proj|w[123])\.weight", name)):
            del state[name]
            # Gate and up have one input, and so one order of columns.
            tensors, _, values[name] = quantized_files.layer(
                writer, 128, 128, 0 if "desc" in writer or "8 bits s" in writer else seed
            )
            state |= {name[: -len("weight")] + key: each for key, each in quantized_files.in_torch(tensors).items()}
        return {name: tensor.contiguous() for name, tensor in state.items()}

    edit(tmp_path, rounded, quantization_config=None if "producer" in config else config)
    if "producer" in config:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))
    model = loaded(tmp_path)
    block, at = model.model.layers[0], "model.layers.0.block_sparse_moe.experts.3."
    torch.testing.assert_close(block.mlp.experts.gate_up_proj[3, 128:].clone().numpy(), values[at + "w3.weight"])
    torch.testing.assert_close(
        block.self_attn.q_proj.to_dense().numpy(), values["model.layers.0.self_attn.q_proj.weight"]
    )
    model.save_pretrained(tmp_path / "again")
    before, after = (
        quantized_files.contents(load_file(each / "model.safetensors")) for each in (tmp_path, tmp_path / "again")
    )
    assert after == before
    assert torch.equal(logits(loaded(tmp_path / "again")), logits(model))


def test_fp8_stacks_that_lie_transposed_stay_quantised_and_can_be_saved(tmp_path):
    text = {"hidden_size": 128, "moe_intermediate_size": 256, "num_experts": 2, "num_experts_per_tok": 2}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 128}
    vision = {"depth": 0, "hidden_size": 16, "out_hidden_size": 16, "deepstack_visual_indexes": []}
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    name, values = "model.language_model.layers.0.mlp.experts.", {}

    def rounded(state):
        for stack, n, k in (("gate_up_proj", 512, 128), ("down_proj", 128, 256)):
            tensors, _, values[stack] = quantized_files.layer("block fp8", k, n, experts=2)
            state[name + stack], state[name + stack + "_scale_inv"] = quantized_files.in_torch(tensors).values()
        return state

    edit(tmp_path, rounded, quantization_config=quantized_files.layer("block fp8")[1])
    model = loaded(tmp_path)
    for stack, stored in values.items():
        assert kgt.accelerate(model)[name + stack].outcome == "quantized"
        assert torch.equal(model.state_dict()[name + stack], torch.from_numpy(stored).mT)
    model.save_pretrained(tmp_path / "again")
    assert distance(logits(loaded(tmp_path / "again")), logits(model)) < 1e-5


def test_a_quantised_layer_that_would_overflow_float16_stays_in_float32(tmp_path):
    config = AutoConfig.for_model("t5", vocab_size=8, d_model=32, d_ff=32, num_layers=1, num_heads=1)
    quantized(AutoModelForSeq2SeqLM.from_config(config), "int8").save_pretrained(tmp_path)
    block = loaded(tmp_path, dtype=torch.float16).encoder.block[0].layer[1].DenseReluDense
    assert (block.wi.weight.dtype, block.wo.weight.dtype) == (torch.float16, torch.float32)
    assert block(torch.ones(1, 32, dtype=torch.float16)).dtype is torch.float32


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}},
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
    ],
)
def test_a_config_that_rounds_no_weight_is_a_dense_checkpoints(config, tmp_path):
    model, _ = models.sparsified(small("llama"))
    model.save_pretrained(tmp_path)
    edit(tmp_path, lambda state: state | {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())})
    edit(tmp_path, quantization_config=config)
    assert distance(logits(loaded(tmp_path, compress=True)), logits(model)) < 1e-5


@pytest.mark.parametrize("format", ["int4", "fp8_block"])
def test_the_scales_of_a_quantised_cache_are_saved_again(format, tmp_path):
    quantized(small("llama", torch.bfloat16), format).save_pretrained(tmp_path)
    scales = {f"model.layers.0.self_attn.{name}": torch.rand(1) for name in ("k_scale", "v_scale", "k_proj.k_scale")}
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    edit(tmp_path, lambda state: state | scales, quantization_config=config)
    before = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    loaded(tmp_path).save_pretrained(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), before, rtol=0, atol=0)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == config


def test_an_adapter_beside_the_weights_is_not_passed_over(tmp_path):
    small("llama").save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UnsupportedError, match="holds an adapter"):
        loaded(tmp_path)


EXPERT = "model.layers.0.block_sparse_moe.experts.3.w3."


@pytest.mark.parametrize(
    ("dropped", "config", "error", "words"),
    [
        ("model.norm.weight", {}, FormatError, "lacks 'model.norm.weight'"),
        ("q_proj", {}, FormatError, "lacks 'model.layers.0.self_attn.q_proj.weight'"),
        ("q_proj.weight_scale", {}, FormatError, "q_proj.*'weight_scale'"),
        (EXPERT, {}, FormatError, f"lacks '{EXPERT}weight'"),
        (EXPERT + "weight_scale", {}, FormatError, f"lacks '{EXPERT}weight_scale'"),
        (".w3.", {}, FormatError, "lacks.*w3"),
        (None, {"intermediate_size": 256}, FormatError, r"w\d.weight' gives a tensor of shape"),
        (None, {"num_local_experts": 3}, FormatError, "has 4 experts for .* says 3"),
        (None, {"quantization_config": None}, FormatError, "no quantization_config"),
        (None, {"quantization_config": {"quant_method": "hqq"}}, UnsupportedError, "'hqq'"),
        (None, {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, UnsupportedError, "'own'.*never run"),
    ],
)
def test_a_faulty_checkpoint_is_refused_by_name(dropped, config, error, words, tmp_path):
    quantized(small("mixtral"), "int4").save_pretrained(tmp_path)
    edit(tmp_path, lambda state: {k: v for k, v in state.items() if not dropped or dropped not in k}, **config)
    with pytest.raises(error, match=words):
        loaded(tmp_path)


def test_a_bias_that_the_model_lacks_is_refused_unless_it_is_zeros(tmp_path):
    model, name = quantized(small("llama"), "int4"), "model.layers.0.mlp.up_proj.bias"
    model.save_pretrained(tmp_path)
    edit(tmp_path, lambda state: state | {name: torch.zeros(128), "mtp.norm.weight": torch.ones(2)})
    with pytest.warns(UserWarning, match="does not use the checkpoint's 'mtp.norm.weight'"):
        assert distance(logits(loaded(tmp_path)), logits(model)) < 1e-5
    edit(tmp_path, lambda state: state | {name: torch.ones(128)})
    with pytest.raises(FormatError, match=f"no place for the checkpoint's '{name}'"):
        loaded(tmp_path)


def test_missing_files_are_named_and_a_checkpoints_code_is_not_run(tmp_path):
    with pytest.raises(InputError, match=r"config\.json"):
        loaded(tmp_path)
    small("llama").save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "own.py").write_text("raise SystemExit")
    edit(tmp_path, auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}, attn_implementation="some/kernel")
    assert distance(logits(loaded(tmp_path)), logits(small("llama"))) < 1e-5
    shard = next(tmp_path.glob("model-00002*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(FormatError, match=f"{shard.name} is truncated"):
        loaded(tmp_path)
    shard.unlink()
    with pytest.raises(FormatError, match=f"{shard.name}', which is missing"):
        loaded(tmp_path)
