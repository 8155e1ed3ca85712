"""Whole models with real shapes and random weights, against stock transformers in bf16 on its best experts path.

python benchmarks/models.py [MODEL...]    # needs transformers, and a GPU with 60 GB
"""

import argparse
import contextlib
import copy
import gc
import time

import torch
from llama import HEADS, PREFILL_TOKENS, SHAPES, attention, decode, eager_us, graph_us, prefill, show
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

import kirigemm.torch as kgt

QWEN = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
QWEN |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936}
# Each has its type, its sizes, and by format the options of `quantize`. bf16 is only accelerated.
MODELS = {
    "qwen3-30b-a3b": ("qwen3_moe", QWEN | {"num_hidden_layers": 8}, {"bf16": None, "fp8_block": {}}),
    "llama-3.1-8b": ("llama", SHAPES | HEADS | {"num_hidden_layers": 32}, {"bf16": None, "int4": {}}),
    "gpt-oss-20b": ("gpt_oss", {"num_local_experts": 32, "num_hidden_layers": 8}, {"mxfp4": {"exclude": "*_attn.*"}}),
}
CACHE_TOKENS = 256
PROMPT_TOKENS, NEW_TOKENS, GENERATIONS = 32, 32, 3
NEW_LENGTHS = (3, 77, 515, 1031, 3001)

Models = dict[str, torch.nn.Module]


def contenders(name: str, layers: int | None, device: str) -> Models:
    kind, sizes, formats = MODELS[name]
    config = AutoConfig.for_model(kind, **sizes | ({"num_hidden_layers": layers} if layers else {}))
    with torch.device(device):
        models = {"stock": AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()}
    for format, options in formats.items():
        models[format] = model = copy.deepcopy(models["stock"])
        if options is not None:
            kgt.quantize(model, format, progress=False, precompile=False, **options)
        kgt.accelerate(model, precompile=False)
        start, kernels, middle = time.perf_counter(), kgt.precompile(model), time.perf_counter()
        kgt.precompile(model)
        show(
            f"{name} in {format}, compiling",
            kernels=kernels,
            first_s=middle - start,
            again_s=time.perf_counter() - middle,
        )
    return models


def stock_paths(models: Models, batched: bool) -> Models:
    """Adds stock's other path for experts, on the same weights. It copies an expert for each routed row."""
    stock = models["stock"]
    if not hasattr(stock.model.layers[0].mlp, "experts"):
        return models
    stock.set_experts_implementation("grouped_mm")
    other = copy.deepcopy(stock, {id(each): each for each in stock.parameters()})
    other.set_experts_implementation("batched_mm")
    return models | {"stock batched": other} if batched else models


def show_gains(case: str, times_us: dict[str, float]) -> None:
    stock_us = min(value for name, value in times_us.items() if name.startswith("stock"))
    ours = {name: stock_us / value for name, value in times_us.items() if not name.startswith("stock")}
    show(case, stock_ms=stock_us / 1000, **ours)


@contextlib.contextmanager
def masks_as_given(models: Models):
    """Switches to the attention of llama.py, which a graph can hold. gpt-oss's sinks need its own."""
    AttentionInterface.register("sdpa_as_given", attention)
    before = models["stock"].config._attn_implementation
    for model in models.values():
        model.config._attn_implementation = "sdpa_as_given" if before == "sdpa" else before
    yield
    for model in models.values():
        model.config._attn_implementation = before


def masks(model: torch.nn.Module) -> dict[str, object]:
    """Gives a prefill's masks for gpt-oss's attention, since a graph cannot hold the making of them."""
    if model.config._attn_implementation != "eager":
        return {}
    hidden = torch.full((1, 1, PREFILL_TOKENS, PREFILL_TOKENS), -torch.inf, dtype=model.dtype, device=model.device)
    full = hidden.triu(1)
    sliding = full + hidden.tril(-model.config.sliding_window)
    return {"attention_mask": {"full_attention": full, "sliding_attention": sliding}}


def steps(name: str, models: Models) -> None:
    stock = models["stock"]
    for batch in (1, 16):
        every = stock_paths(models, batched=True)
        with masks_as_given(every):
            for mode, timer in (("graph", graph_us), ("eager", eager_us)):
                window = getattr(stock.config, "sliding_window", None)  # one mask then fits every layer's cache
                step = decode(stock, batch, window or CACHE_TOKENS, grouped=False)
                show_gains(f"{name}, decode at batch {batch}, {mode}", timer(every, step))
    with masks_as_given(models):
        for mode, timer in (("graph", graph_us), ("eager", eager_us)):
            show_gains(f"{name}, prefill of {PREFILL_TOKENS}, {mode}", timer(models, prefill(stock, **masks(stock))))


def seconds(model: torch.nn.Module, prompt_tokens: int, new_tokens: int, **options: object) -> float:
    prompt = torch.randint(model.config.vocab_size, (1, prompt_tokens), device=model.device)
    start = time.perf_counter()
    model.generate(prompt, min_new_tokens=new_tokens, max_new_tokens=new_tokens, do_sample=False, **options).cpu()
    return time.perf_counter() - start


def tokens_per_second(models: Models, **options: object) -> dict[str, float]:
    """The models take turns, and each one's best counts."""
    turns = [
        {key: seconds(model, PROMPT_TOKENS, NEW_TOKENS, **options) for key, model in models.items()}
        for _ in range(GENERATIONS)
    ]
    return {key: NEW_TOKENS / min(turn[key] for turn in turns) for key in models}


def generating(name: str, models: Models) -> None:
    for model in models.values():
        seconds(model, PROMPT_TOKENS, 2)
    first = {key: max(seconds(model, length, 1) for length in NEW_LENGTHS) for key, model in models.items()}
    show(f"{name}, seconds to the first token at a new length, at most", **first)
    show(f"{name}, tokens a second through generate, eager", **tokens_per_second(models))


def generating_compiled(name: str, models: Models) -> None:
    for model in 2 * [*models.values()]:  # the first call compiles, and the second captures a graph
        seconds(model, PROMPT_TOKENS, NEW_TOKENS, cache_implementation="static")
    rates = tokens_per_second(models, cache_implementation="static")
    show(f"{name}, tokens a second through generate, compiled", **rates)
    torch.compiler.reset()


def layers_compiled(name: str, models: Models) -> None:
    """Times a compiled decode step of the layers alone, so that a few of them stand for all. This removes the heads."""
    for model in models.values():
        model.lm_head = torch.nn.Identity()
    compiled = {key: torch.compile(model, dynamic=False) for key, model in models.items()}
    with masks_as_given(models):
        for batch in (1, 16):
            step = decode(models["stock"], batch, CACHE_TOKENS, grouped=True)
            for model in (models["stock"], *compiled.values()):  # the first call fills the cache
                step(model)
            show_gains(f"{name}, layers alone at batch {batch}, compiled", graph_us(compiled, step))
    torch.compiler.reset()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[*MODELS], help=", ".join(MODELS))
    parser.add_argument("--layers", type=int)
    parser.add_argument("--compiled", action="store_true", help="also run under torch.compile, which takes minutes")
    arguments = parser.parse_args()
    for name in arguments.models:
        models = contenders(name, arguments.layers, "cuda")
        generating(name, models)
        if arguments.compiled:
            generating_compiled(name, models)
        steps(name, models)
        if arguments.compiled and name.startswith("llama"):
            layers_compiled(name, models)
        del models
        gc.collect()


if __name__ == "__main__":
    main()
