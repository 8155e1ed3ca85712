"""The linear layers of one forward pass, on one GPU, from a Hugging Face config.json."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kirigemm.errors import FormatError, InputError, UnsupportedError, unknown_name
from kirigemm.workloads._values import element_type, shown, whole
from kirigemm.workloads._workload import Gemm, Tally, printable

_MAX_LAYERS = 10_000
_NEVER_QUANTIZED = ("lm_head", "router", "shared_router")
_EXPERTS_APART = "Each is a call of its own; --batch-experts comes nearer to a server's grouped kernel."


class Deployment(NamedTuple):
    """How a model is run, which its config does not say."""

    tp: int = 1
    fused: bool = True
    batch_experts: bool = False


class _Layers:
    """A config's fields, and the parts that models are made of."""

    def __init__(self, config: dict[str, Any], tally: Tally, tokens: int, deployment: Deployment) -> None:
        self.config, self.tally, self.tokens = config, tally, tokens
        self.tp, self.fused, self.batch_experts = deployment
        self.dtype = element_type(config.get("dtype") or config.get("torch_dtype"))
        self.w_layout = "kn" if config["model_type"] == "gpt2" else "nk"
        quantization = config.get("quantization_config")
        self.method, self.scale_block = None, 0
        if isinstance(quantization, dict):
            self.method = element_type(quantization.get("quant_method", "quantized"))
            if isinstance(block := quantization.get("weight_block_size"), list) and block:
                self.scale_block = whole("weight_block_size", block[-1])

    def size(self, *names: str, default: int | None = None, least: int = 1) -> int:
        name = next((name for name in names if self.config.get(name) is not None), names[0])
        if self.config.get(name) is None and default is not None:
            return default
        size = whole(name, self.config.get(name))
        if size < least:
            raise FormatError(f"{name} must be at least {least}.")
        if "layers" in name and size > _MAX_LAYERS:
            raise UnsupportedError(f"{name} is {size:,}, past the limit of {_MAX_LAYERS:,}.")
        return size

    def listed(self, name: str) -> list[Any]:
        value = self.config.get(name) or []
        if not isinstance(value, list):
            raise FormatError(f"{name} must be a list, but is {shown(value)}.")
        return value

    @property
    def hidden(self) -> int:
        return self.size("hidden_size", "n_embd", "d_model")

    @property
    def depth(self) -> int:
        return self.size("num_hidden_layers", "n_layer")

    def shard(self, size: int, what: str) -> int:
        if size % self.tp:
            raise InputError(f"--tp {self.tp} does not divide {what}, which is {size:,}.")
        return size // self.tp

    def add(
        self, name: str, n: int, k: int, count: int, *, m: int | None = None, batch: int = 1, bias: bool = False
    ) -> None:
        quantized = self.method and name not in _NEVER_QUANTIZED and (self.method != "mxfp4" or "expert" in name)
        w_dtype = self.method if quantized else self.dtype
        x_dtype = w_dtype if w_dtype == "fp8" else self.dtype
        w_layout = "nk" if name == "lm_head" else self.w_layout
        if count and batch:
            block = self.scale_block if quantized else 0
            gemm = Gemm(m or self.tokens, n, k, batch, x_dtype, w_dtype, self.dtype, "mk", w_layout, bias, block)
            self.tally.add(gemm, count, name)

    def side_by_side(self, parts: dict[str, int], k: int, count: int, pattern: str = "{}", **options: Any) -> None:
        """Layers with one input, which servers join into one GEMM."""
        joined = {("" if len(max(parts, key=len)) == 1 else "_").join(parts): sum(parts.values())}
        for name, n in (joined if self.fused else parts).items():
            self.add(pattern.format(name), n, k, count, **options)

    def attention(
        self, count: int, heads: int, kv_heads: int, width: int, pattern: str = "{}", parts: str = "qkv", **options: Any
    ) -> None:
        q = self.shard(heads, "the number of attention heads") * width
        replicated = self.tp % kv_heads == 0
        kv = (1 if replicated else self.shard(kv_heads, "the number of key-value heads")) * width
        self.side_by_side({part: q if part == "q" else kv for part in parts}, self.hidden, count, pattern, **options)
        if self.config["model_type"] in ("qwen2", "qwen2_moe"):
            options["bias"] = False
        self.add(pattern.format("o"), self.hidden, q, count, **options)

    def gated_mlp(self, count: int, width: int, pattern: str = "{}", **options: Any) -> None:
        width = self.shard(width, "the MLP's width")
        self.side_by_side({"gate": width, "up": width}, self.hidden, count, pattern, **options)
        self.add(pattern.format("down"), self.hidden, width, count, **options)

    def plain_block(self, count: int, heads: int, width: int, m: int | None = None) -> None:
        self.attention(count, heads, heads, self.hidden // heads, m=m, bias=True)
        width = self.shard(width, "the MLP's width")
        self.add("fc1", width, self.hidden, count, m=m, bias=True)
        self.add("fc2", self.hidden, width, count, m=m, bias=True)

    def experts(self, count: int) -> None:
        total = self.size("n_routed_experts", "num_experts", "num_local_experts")
        chosen = self.size("num_experts_per_tok", "top_k_experts", "experts_per_token")
        if chosen > total:
            raise FormatError(f"Each token takes {chosen} experts, but there are only {total}.")
        # The number of experts that uniform routing is expected to reach. They share the rows evenly.
        reached = round(total * (1 - (1 - chosen / total) ** self.tokens))
        active = min(max(reached, chosen), self.tokens * chosen)
        rows, with_one_more = divmod(self.tokens * chosen, active)
        bias = self.config["model_type"] == "gpt_oss"
        self.add("router", total, self.hidden, count, bias=bias)
        width = self.size("moe_intermediate_size", "intermediate_size")
        for m, experts in ((rows, active - with_one_more), (rows + 1, with_one_more)):
            calls, batch = (count, experts) if self.batch_experts else (count * experts, 1)
            self.gated_mlp(calls, width, "expert_{}", m=m, batch=batch, bias=bias)
        how = "Those with equal rows are one batch." if self.batch_experts else _EXPERTS_APART
        self.tally.note(f"Routing is taken as uniform: {active} of a layer's {total} experts are active. {how}")

    def head(self, name: str = "lm_head", bias: bool = False) -> None:
        self.add(name, -(-self.size("vocab_size") // self.tp), self.hidden, 1, bias=bias)


def _grouped_attention(model: _Layers) -> None:
    heads, kind = model.size("num_attention_heads"), model.config["model_type"]
    # These families have defaults of their own, which are not the hidden size over the heads.
    own_default = kind.startswith("gemma") or kind in ("qwen3", "gpt_oss")
    width = model.size("head_dim", default=None if own_default else model.hidden // heads)
    kv_heads = model.size("num_key_value_heads", default=heads if kind in ("llama", "phi3") else None)
    bias = bool(model.config.get("attention_bias", kind in ("qwen2", "qwen2_moe", "gpt_oss")))
    model.attention(model.depth, heads, kv_heads, width, bias=bias)


def _dense_decoder(model: _Layers) -> None:
    _grouped_attention(model)
    model.gated_mlp(model.depth, model.size("intermediate_size"), bias=bool(model.config.get("mlp_bias")))
    model.head()


def _expert_decoder(model: _Layers) -> None:
    _grouped_attention(model)
    step, dense = model.size("decoder_sparse_step", default=1), model.listed("mlp_only_layers")
    routed = sum((layer + 1) % step == 0 and layer not in dense for layer in range(model.depth))
    if routed < model.depth:
        model.gated_mlp(model.depth - routed, model.size("intermediate_size"), "dense_{}")
    model.experts(routed)
    if shared := model.size("shared_expert_intermediate_size", default=0, least=0):
        model.gated_mlp(routed, shared, "shared_{}")
        model.add("shared_router", 1, model.hidden, routed)
    model.head()


def _deepseek(model: _Layers) -> None:
    depth, hidden = model.depth, model.hidden
    heads = model.shard(model.size("num_attention_heads"), "the number of attention heads")
    plain, rotary, value = map(model.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    kv_rank = model.size("kv_lora_rank")
    if q_rank := model.size("q_lora_rank", default=0, least=0):
        model.side_by_side({"q_a": q_rank, "kv_a": kv_rank + rotary}, hidden, depth)
        model.add("q_b", heads * (plain + rotary), q_rank, depth)
    else:
        model.add("q", heads * (plain + rotary), hidden, depth)
        model.add("kv_a", kv_rank + rotary, hidden, depth)
    model.add("kv_b", heads * (plain + value), kv_rank, depth)
    model.add("o", hidden, heads * value, depth)
    first, step = model.size("first_k_dense_replace", least=0), model.size("moe_layer_freq", default=1)
    routed = sum(layer % step == 0 for layer in range(first, depth))
    model.gated_mlp(depth - routed, model.size("intermediate_size"), "dense_{}")
    model.experts(routed)
    if shared := model.size("n_shared_experts", default=0, least=0):
        model.gated_mlp(routed, shared * model.size("moe_intermediate_size"), "shared_{}")
    model.head()
    if model.config.get("num_nextn_predict_layers"):
        model.tally.note("The layers for multi-token prediction are left out.")


def _gemma4(model: _Layers) -> None:
    for name in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if model.config.get(name):
            raise UnsupportedError(f"A gemma4 config with {name} is not read. Profile the model, and pass the trace.")
    kinds = model.listed("layer_types")
    if len(kinds) != model.depth:
        raise FormatError(f"layer_types lists {len(kinds)} layers, but there are {model.depth}.")
    full, heads, kv_heads = (
        kinds.count("full_attention"),
        *map(model.size, ("num_attention_heads", "num_key_value_heads")),
    )
    model.attention(model.depth - full, heads, kv_heads, model.size("head_dim"))
    parts = "qkv"
    if model.config.get("attention_k_eq_v"):
        parts, kv_heads = "qk", model.size("num_global_key_value_heads", default=kv_heads)
    model.attention(full, heads, kv_heads, model.size("global_head_dim"), "{}_global", parts)
    model.gated_mlp(model.depth, model.size("intermediate_size"))
    if model.config.get("enable_moe_block"):
        model.experts(model.depth)
    model.head()


def _gpt2(model: _Layers) -> None:
    model.fused = True  # as its checkpoint stores q, k and v
    model.plain_block(model.depth, model.size("n_head"), model.size("n_inner", default=4 * model.hidden))
    model.head()


def _encoder(model: _Layers) -> None:
    model.plain_block(model.depth, model.size("num_attention_heads"), model.size("intermediate_size"))


def _bert(model: _Layers) -> None:
    _encoder(model)
    if {"BertForMaskedLM", "BertForPreTraining"} & set(map(str, model.listed("architectures"))):
        model.add("mlm_transform", model.hidden, model.hidden, 1, bias=True)
        model.head("mlm_head", bias=True)
    else:
        model.tally.note("The pooler and the task's head are left out.")


def _vit(model: _Layers) -> None:
    side = model.size("patch_size")
    patches = (model.size("image_size") // side) ** 2
    images = -(-model.tokens // (patches + 1))
    model.add(
        "patch_embed", model.hidden, model.size("num_channels", default=3) * side**2, 1, m=images * patches, bias=True
    )
    _encoder(model)
    if isinstance(labels := model.config.get("id2label"), dict) and labels:
        model.add("classifier", len(labels), model.hidden, 1, m=images, bias=True)
    model.tally.note(f"An image is {patches + 1} tokens, so the pass is taken to hold {images:,} images.")


def _whisper(model: _Layers) -> None:
    frames, depth, heads = map(model.size, ("max_source_positions", "decoder_layers", "decoder_attention_heads"))
    model.plain_block(
        model.size("encoder_layers"), model.size("encoder_attention_heads"), model.size("encoder_ffn_dim"), frames
    )
    model.plain_block(depth, heads, model.size("decoder_ffn_dim"))
    width = model.hidden // heads
    model.attention(depth, heads, heads, width, "cross_{}", "q", bias=True)
    model.side_by_side(
        dict.fromkeys("kv", heads // model.tp * width), model.hidden, depth, "cross_{}", m=frames, bias=True
    )
    model.head()
    model.tally.note(
        f"The encoder runs once, on {frames:,} frames, without its convolutions. Tokens are the decoder's."
    )


_FAMILIES: dict[str, Callable[[_Layers], None]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "gemma3_text"), _dense_decoder),
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss"), _expert_decoder),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _deepseek),
    "gemma4_text": _gemma4,
    "gpt2": _gpt2,
    "bert": _bert,
    "vit": _vit,
    "whisper": _whisper,
}


def read_config(config: dict[str, Any], tally: Tally, tokens: int | None, deployment: Deployment) -> None:
    if isinstance(inner := config.get("text_config"), dict):
        config = config | {name: value for name, value in inner.items() if value is not None}
        tally.note("Only the language model, under text_config, is read.")
    kind = printable(str(config["model_type"]))
    if kind not in _FAMILIES:
        raise UnsupportedError(str(unknown_name("model_type", kind, _FAMILIES)))
    if tokens is None:
        raise InputError("A model's config does not say how many tokens a pass has. Pass --tokens.")
    model = _Layers(config, tally, tokens, deployment)
    share = f", on one GPU of {model.tp}" if model.tp > 1 else ""
    tally.note(f"The linear layers of one forward pass at M = {tokens:,}{share}. Attention itself is not among them.")
    if model.method:
        tally.note(f"The model is quantized ({model.method}). Its head and routers are taken to stay as they were.")
    _FAMILIES[kind](model)
