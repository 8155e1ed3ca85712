"""Compiles, ahead of a converted model's first call, every kernel that its forward pass can need."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kirigemm import jit, settings
from kirigemm.arithmetic import ceil_div
from kirigemm.dispatch import experts, grouped, operands
from kirigemm.dispatch.call import Call, ExpertsCall, GroupedCall
from kirigemm.dtypes import as_dtype
from kirigemm.hardware import Gpu
from kirigemm.hardware.present import GpuLike, present_gpu, resolve
from kirigemm.kernels.gemm import X_SCALE_COLUMNS
from kirigemm.kernels.quantize import launches
from kirigemm.kernels.sparsify import launches as sparse_launches
from kirigemm.launch import Source
from kirigemm.lowering import any_size
from kirigemm.lowering.steps import Lowering
from kirigemm.runtime.progress import progress
from kirigemm.torch._compressed import SparseLayer
from kirigemm.torch._experts import Experts, FrozenExperts, is_llama4, stack_names, takes_fp8
from kirigemm.torch._layers import is_conv1d
from kirigemm.torch._products import allows_tf32
from kirigemm.torch._quantized import FP8_ROWS, QuantizedLayer, has_fp8_kernels
from kirigemm.torch._survey import check_model

# Every count of tokens up to 8,192, and beyond that enough of them to meet each kernel that the model picks there.
_COUNTS = (*range(2, 8193), *range(8193, 2**17, 127))
_USUAL_TOP_K = 8
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class _Need(NamedTuple):
    """This is one call of a layer, as it is with one row and with more, and the counts of rows that it is made for."""

    single: any_size.Work | None
    several: any_size.Work
    counts: Sequence[int]


def precompile(model: nn.Module, gpu: GpuLike = None) -> int:
    """Compiles the kernels that the converted layers need at any count of tokens, and returns how many were missing.

    By default it serves the layers that are on a GPU. With `gpu`, a card's name, it serves all of them for that card.
    """
    check_model(model)
    met: set[object] = set()  # layers
    seen: set[object] = set()  # their calls
    wanted: dict[str, set[Source]] = defaultdict(set)
    for module in model.modules():
        if not isinstance(module, Experts) and not _is_linear(module):
            continue
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if not tensors or tensors[0].is_meta or (gpu is None and not tensors[0].is_cuda):
            continue
        if (likeness := _likeness(module, tensors)) in met:
            continue
        met.add(likeness)
        card = present_gpu(tensors[0].device.index) if gpu is None else resolve(gpu)
        lowering = Lowering(card, settings=settings.current())
        list_needs = _of_experts if isinstance(module, Experts) else _of_linear
        for need in list_needs(module, tensors[0].device, card, wanted[card.arch]):
            if (key := (card, need.several, len(need.counts))) not in seen:
                seen.add(key)
                wanted[card.arch] |= any_size.sources(need.several, lowering, need.counts)
                wanted[card.arch] |= any_size.at_count(need.single, lowering, 1) if need.single else set()
    compiled = 0
    for arch, sources in wanted.items():
        with progress(f"Compiling for {arch}") as show:
            compiled += jit.compile_all(sources, arch, show)
    return compiled


def _is_linear(module: nn.Module) -> bool:
    return type(module).__module__.startswith("kirigemm.torch.") and (
        isinstance(module, nn.Linear) or is_conv1d(module)
    )


def _likeness(module: Any, tensors: list[Tensor]) -> object:
    """Gives all that decides a layer's calls, since a model repeats a few layers many times."""
    memory = [(each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % 256) for each in tensors]
    forms = [form._replace(origins=()) for form in vars(module).get("_forms", {}).values()]
    return type(module), *memory, *forms, *map(vars(module).get, ("dtype", "in_features", "out_features", "_fusion"))


def _top_ks(module: Any) -> set[int]:
    """Gives the counts of experts that a token may go to. A config may list one for each layer."""
    stated = next(filter(None, (getattr(module.config, name, None) for name in _TOP_K_NAMES)), _USUAL_TOP_K)
    return {stated} if isinstance(stated, int) else set(stated)


def _of_linear(layer: Any, device: torch.device, card: Gpu, found: set[Source]) -> Iterator[_Need]:
    compressed = isinstance(layer, QuantizedLayer | SparseLayer)
    dtype, transposed = (layer.dtype if compressed else layer.weight.dtype), is_conv1d(layer) and not compressed
    if compressed and dtype is torch.float32:
        return
    weight = layer.matrix if compressed else layer.weight.detach()
    k, bias = weight.shape[0 if transposed else 1], None if layer.bias is None else layer.bias.detach()
    tf32 = dtype is torch.float32 and allows_tf32()

    def product(x: Tensor, **terms: Any) -> Any:
        return operands.check(Call(x, weight, bias=bias, linear=not transposed, tf32=tf32, **terms)).product

    rounds = isinstance(layer, QuantizedLayer) and layer._forms["weight"].takes_fp8 and has_fp8_kernels(card)
    exact = _COUNTS[: FP8_ROWS - 1] if rounds else _COUNTS
    x = torch.empty((2, k), dtype=dtype, device=device)
    if 0 not in weight.shape:
        yield _Need(product(x[:1]), product(x), exact)
        # Some models, such as Mamba, multiply by a layer's weight themselves, which expands it.
        if isinstance(layer, QuantizedLayer):
            found.add(launches.expand(weight.encoding, weight.shape[0], k, as_dtype(dtype), k).source)
        elif compressed:
            found.add(sparse_launches.expand(sparse_launches.WeightShape(*weight.shape), weight.dtype).source)
    if rounds:
        found.add(launches.quantize_activations(2, k, as_dtype(dtype), (k, 1)).source)
        scales = x.new_empty((ceil_div(k, X_SCALE_COLUMNS), launches.scale_pitch(2)), dtype=torch.float32).T[:2]
        codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        yield _Need(None, product(codes, scale_a=scales, out_dtype=dtype), _COUNTS[len(exact) :])


def _of_experts(module: Any, device: torch.device, card: Gpu, found: set[Source]) -> Iterator[_Need]:
    for top_k in {1} if is_llama4(module) else _top_ks(module):
        yield from _at_top_k(module, device, card, top_k)


def _at_top_k(module: Any, device: torch.device, card: Gpu, top_k: int) -> Iterator[_Need]:
    names, frozen = stack_names(module), isinstance(module, FrozenExperts)
    dtype = module.dtype if frozen else module.down_proj.dtype
    if frozen and dtype is torch.float32:
        return
    up, down = (module._stack(name, dtype) for name in names)
    biases = [getattr(module, name + "_bias").detach() if module.has_bias else None for name in names]
    up, down = (each.detach() if isinstance(each, Tensor) else each for each in (up, down))
    if module._fusion is None:
        ends = torch.zeros(up.shape[0], dtype=torch.int64, device=device)
        for weight, bias in zip((up, down), biases, strict=True):
            x = torch.empty((2, weight.shape[2]), dtype=dtype, device=device)
            one, two = (grouped.check(GroupedCall(rows, weight, ends, bias=bias)).product for rows in (x[:1], x))
            yield _Need(one, two, [count * top_k for count in (1, *_COUNTS) if count * top_k > 1])
        return

    def layer(tokens: int, rounds: bool) -> Any:
        x = torch.empty((tokens, up.shape[2]), dtype=dtype, device=device)
        ids = x.new_zeros((tokens, top_k), dtype=torch.int64)
        terms = dict(zip(("gate_up_bias", "down_bias"), biases, strict=True)) | module._fusion._asdict()
        return experts.check(ExpertsCall(x, up, down, ids, ids.float(), quantize_activations=rounds, **terms)).product

    rounds = frozen and takes_fp8(module) and has_fp8_kernels(card)
    exact = _COUNTS[: max(((FP8_ROWS + 1) * up.shape[0] - 1) // top_k - 1, 0)] if rounds else _COUNTS
    yield _Need(layer(1, False), layer(2, False), exact)
    if rounds:
        yield _Need(None, layer(2, True), _COUNTS[len(exact) :])
