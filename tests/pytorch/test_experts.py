"""`accelerate` on stacked experts, against transformers' own code."""

import copy
import pickle
from types import MethodType

import peft
import pytest
import torch
from support import models
from support.models import distance, logits
from support.moe_models import ARCHITECTURES, expanded, quantized, small

import kirigemm as kg
import kirigemm.torch as kgt
from kirigemm.errors import UnsupportedError
from kirigemm.torch import _experts


@pytest.fixture
def calls(monkeypatch):
    """Lists the names of the calls that experts make."""
    made = []
    for name in ("experts", "grouped_linear"):
        monkeypatch.setattr(_experts, name, lambda *a, name=name, **k: made.append(name) or getattr(kg, name)(*a, **k))
    return made


def gradients(model):
    model(models.tokens(), labels=models.tokens()).loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_model_gives_the_same_logits_and_gradients(kind, calls):
    stock, model = small(kind), small(kind)
    assert kgt.accelerate(model).share > 0.99
    assert distance(logits(model), logits(stock)) < 1e-5
    assert distance(gradients(model), gradients(stock)) < 1e-5
    assert calls == ["experts"]
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_quantised_experts_give_the_logits_and_gradients_of_their_values(kind):
    model = quantized(small(kind, torch.bfloat16), "mxfp4")
    plain = expanded(model)
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_(name in dict(model.named_parameters()))
    assert distance(logits(model), logits(plain)) < 0.03
    assert distance(gradients(model), gradients(plain)) < 0.05
    kgt.decompress(model)
    assert distance(logits(model), logits(plain)) < 0.03


@pytest.mark.parametrize(("activation", "expected"), [("gelu_new", ["experts"]), ("mish", ["grouped_linear"] * 2)])
def test_only_a_gate_that_is_recognised_is_fused(activation, expected, calls):
    model = small("mixtral", hidden_act=activation)
    stock = logits(model)
    kgt.accelerate(model)
    assert distance(logits(model), stock) < 1e-5
    assert calls == expected


def test_a_gate_that_differs_only_for_large_inputs_is_the_models_own(calls):
    model = small("gpt_oss")
    experts = model.model.layers[0].mlp.experts
    experts._apply_gate = MethodType(lambda self, x: (torch.relu(x[:, ::2]) * x[:, 1::2]).clamp(max=500), experts)
    stock = logits(model)
    kgt.accelerate(model)
    assert distance(logits(model), stock) < 1e-5
    assert calls == ["grouped_linear"] * 2


def test_excluded_experts_stay_with_transformers(calls):
    model = small("mixtral", num_hidden_layers=2)
    report = kgt.accelerate(model, exclude="*.1.mlp.experts")
    assert [layer.outcome for layer in report.layers if "experts" in layer.name] == ["dense"] * 2 + ["left"] * 2
    logits(model)
    assert calls == ["experts"]


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_that_are_2_4_are_compressed_and_stored(kind, tmp_path):
    stock = small(kind, torch.bfloat16)
    for weight in (stock.model.layers[0].mlp.experts.gate_up_proj, stock.model.layers[0].mlp.experts.down_proj):
        stack = weight.data.mT if kind == "gpt_oss" else weight.data
        stack.copy_(kg.sparse.prune(stack))
    model = copy.deepcopy(stock)
    assert [layer.outcome for layer in kgt.accelerate(model, compress=True).layers].count("sparse") == 2
    assert distance(logits(model), logits(stock)) < 0.03
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(stock).from_pretrained(tmp_path)), logits(stock))
    assert torch.equal(logits(kgt.from_pretrained(tmp_path, compress=True, progress=False)), logits(model))
    kgt.save(model, tmp_path / "compact")
    assert distance(logits(kgt.load(small(kind, torch.bfloat16), tmp_path / "compact")), logits(model)) < 0.03
    assert distance(logits(model.half()), logits(stock.half())) < 0.01


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
def test_lora_on_the_experts_own_weights_trains(kind):
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    stock, model = small(kind), small(kind)
    kgt.accelerate(model)
    tuned = []
    for each in (stock, model):
        torch.manual_seed(0)
        tuned.append(peft.get_peft_model(each, copy.deepcopy(config)))
    assert distance(*map(logits, tuned)) < 1e-5
    assert distance(*map(gradients, tuned)) < 1e-5


def test_experts_and_their_adapter_are_never_parted_by_quantising(tmp_path):
    config = peft.LoraConfig(
        target_modules=["q_proj"], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    torch.manual_seed(0)
    tuned = peft.get_peft_model(small("mixtral"), config)
    tuned.save_pretrained(tmp_path)
    expected = logits(tuned)
    assert distance(logits(quantized(tuned, "int8")), expected) < 0.05
    base = quantized(small("mixtral"), "int8")
    with pytest.raises(UnsupportedError, match="has not adapted those experts"):
        base.load_state_dict({"model.layers.0.mlp.experts.lora_A.default.weight": torch.ones(1)}, strict=False)
    reloaded = [peft.PeftModel.from_pretrained(each, tmp_path) for each in (expanded(base), base)]
    assert distance(*map(logits, reloaded)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("llama4_text", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_lora_on_frozen_experts_trains_as_on_their_values_and_leaves_them_compressed(kind, targets):
    base, tuned = quantized(small(kind), "int4"), []
    for each in (expanded(base), base):
        torch.manual_seed(0)
        tuned.append(peft.get_peft_model(each, peft.LoraConfig(init_lora_weights=False, **targets)))
    assert distance(*map(logits, tuned)) < 1e-5
    assert distance(*map(gradients, tuned)) < 1e-4
    assert torch.equal(logits(copy.deepcopy(tuned[1])), logits(tuned[1]))
    expected = logits(tuned[0])
    assert distance(*(logits(each.unload()) for each in map(copy.deepcopy, tuned))) < 1e-5
    assert {each.dtype for name, each in base.named_buffers() if ".experts." in name} == {torch.uint8}
    with pytest.raises(UnsupportedError, match="decompress"):
        copy.deepcopy(tuned[1]).merge_and_unload()
    kgt.decompress(tuned[1])
    assert distance(logits(tuned[1].merge_and_unload()), expected) < 1e-5


@pytest.mark.parametrize(("option", "name"), [("target_parameters", "v_proj.weight"), ("modules_to_save", "mlp")])
def test_a_compressed_layer_that_peft_cannot_train_is_not_passed_over(option, name):
    config = peft.LoraConfig(target_modules=["q_proj"], **{option: [name]})
    with pytest.raises(UnsupportedError, match=option):
        peft.get_peft_model(models.sparsified(small("llama"))[0], config)


def test_the_fp8_layers_that_transformers_loads_are_taken_as_they_are(tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    expected, model = quantized(small("qwen3_moe", torch.bfloat16), "fp8_block"), small("qwen3_moe", torch.bfloat16)
    # Without a GPU, transformers' own loading would expand them.
    replace_with_fp8_linear(model, ["lm_head"], FineGrainedFP8Config(), pre_quantized=True)
    state = {}
    for key, value in expected.state_dict().items():
        if hasattr(value, "source"):
            codes = kg.quant.quantize(small("qwen3_moe", torch.bfloat16).get_parameter(key), "fp8_block")
            state |= {key + name[len("weight") :]: each for name, each in codes.to_checkpoint().tensors.items()}
    model.load_state_dict(state, assign=True, strict=False)
    assert kgt.accelerate(model).share == kgt.accelerate(expected).share > 0.99
    assert torch.equal(logits(model), logits(expected))
    assert model.state_dict().keys() == expected.state_dict().keys()
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(kgt.from_pretrained(tmp_path, progress=False)), logits(expected))
