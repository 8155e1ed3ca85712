"""Streams a checkpoint's weights into a transformers model whose own are on the meta device."""

import contextlib
import copy
import ctypes
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Transpose, dot_natural_key

from kirigemm import quant
from kirigemm.arithmetic import ceil_div
from kirigemm.errors import FormatError, InputError, UnsupportedError
from kirigemm.runtime.progress import progress
from kirigemm.torch import _configs, _files, _names
from kirigemm.torch._experts import is_llama4, is_transposed
from kirigemm.torch._files import Entry
from kirigemm.torch._frozen import FrozenWeight
from kirigemm.torch._layers import is_conv1d, make_frozen, weight_shape
from kirigemm.torch._names import Place
from kirigemm.torch._storage import listed
from kirigemm.torch._survey import Layer, survey

Sources = list[tuple[Entry, Place]]
_OF_THE_CACHE = r"\.[kvq]_(scale|zero_point)$"
# Older files hold what models now compute, and the scales of activations and caches, which stay in the model's type.
_UNUSED = (
    r"(rotary_emb\.inv_freq|position_ids|attn\.(masked_)?bias)$",
    r"\.(input|output)_(scale|zero_point)$",
    _OF_THE_CACHE,
)
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def fill(
    model: Any, entries: list[Entry], config: _configs.Config | None, device: Any, dtype: torch.dtype, shown: bool
) -> None:
    """Checks that the names match before it reads any weight."""
    conversions = get_model_conversion_mapping(model)
    filling = _Filling(model, config, device, dtype)
    targets = filling.match(entries, conversions + _names.llama4_experts() * any(map(is_llama4, model.modules())))
    filling.prepare(targets)
    with progress("Loading") if shown else contextlib.nullcontext() as show:
        # The largest come first, while there is most room for the copies that loading them takes.
        for done, key in enumerate(sorted(targets, key=lambda key: -filling.empty[key].numel()), 1):
            filling.load(key, targets[key])
            filling.trim()
            if show:
                show(done, len(targets), key)
    filling.tie()
    model._weight_conversions = [each for each in conversions if each.was_used()]  # which `save_pretrained` undoes
    # No layer reads these, but a server that is given the saved model does.
    of_cache = (entry for entry in entries if re.search(_OF_THE_CACHE, entry.name) and entry.name not in targets)
    model._cache_scales = {entry.name: _files.read([entry.parts["weight"]])[0] for entry in of_cache}
    if filling.expanded:
        warnings.warn(
            f"No kernel takes these as they are stored, so they are dense: {listed(filling.expanded)}.", stacklevel=3
        )


class _Filling:
    def __init__(self, model: Any, config: _configs.Config | None, device: Any, dtype: torch.dtype) -> None:
        self.model, self.config, self.device = model, config, device
        self.empty: dict[str, Tensor] = model.state_dict()
        self.layers = {layer.key: layer for layer in survey(model) if not layer.obstacle}
        self.in_float32 = [re.compile(pattern.replace("*", ".*")) for pattern in model._get_dtype_plan(dtype)]
        self.expanded: list[str] = []

    def match(self, entries: list[Entry], conversions: list[Any]) -> dict[str, Sources]:
        """Returns the entries that make each of the model's tensors."""
        names, among = _names.Names(conversions), (self.model.base_model_prefix, self.empty)
        ignored = (*_UNUSED, *(self.model._keys_to_ignore_on_load_unexpected or ()))
        targets, unused = defaultdict(list), []
        for entry in sorted(entries, key=lambda entry: dot_natural_key(entry.name)):
            place = names.place(entry.name, *among)
            if place.key not in self.empty and entry.name in self.empty:
                place = Place(entry.name)
            if entry.quantized and self.config is None:
                raise FormatError(f"{entry.name!r} is quantised, but config.json has no quantization_config.")
            if place.key in self.empty:
                targets[place.key].append((entry, place))
            elif not any(re.search(pattern, name) for pattern in ignored for name in (entry.name, place.key)):
                unused.append((entry, place))
        self._check_unused(unused)
        return targets

    def prepare(self, targets: dict[str, Sources]) -> None:
        """Refuses a checkpoint that lacks a tensor, and gives their values to those that no checkpoint holds."""
        given = set(targets)
        for key, sources in targets.items():
            _, place = sources[0]
            first, *others = place.converter.target_patterns if place.converter else [key]
            given.update(key.replace(first, other) for other in others)
            if place.stacks_experts:
                _check_experts(key, sources, len(self.empty[key]))
        tied = self.model.all_tied_weights_keys
        given |= {source for target, source in tied.items() if target in given}
        given |= {target for target, source in tied.items() if source in given}
        optional = self.model._keys_to_ignore_on_load_missing or ()
        absent = [key for key in self.empty if key not in given]
        if missing := [key for key in absent if not any(re.search(pattern, key) for pattern in optional)]:
            raise FormatError(f"The checkpoint lacks {listed(missing)}.")
        for key in given & self.empty.keys():
            self.model.get_parameter_or_buffer(key)._is_hf_initialized = True
        for key in (*absent, *(name for name, _ in self.model.named_non_persistent_buffers(remove_duplicate=False))):
            self._put(key, torch.zeros_like(self.model.get_parameter_or_buffer(key), device=self.device))
        self.model.initialize_weights()

    def load(self, key: str, sources: Sources) -> None:
        (entry, place), layer = sources[0], self.layers.get(key)
        stays_quantized = all(each.quantized for each, _ in sources) and not (layer and layer.rewritten)
        if layer is not None and stays_quantized and (turned := _is_turned(layer, entry, place)) is not None:
            with _naming(entry.name):
                pieces = [self._matrix(run, key, place.stacks_experts, turned) for run in _runs(sources)]
                self.trim()
                matrix = quant.concatenate(pieces) if len(pieces) > 1 else pieces[0]
            _check_shape(entry.name, matrix.shape, weight_shape(layer.module, layer.shape))
            make_frozen(layer.module, layer.attribute, FrozenWeight(matrix, self._type_of(key)))
        elif place.converter is None:
            if len(sources) > 1:
                raise FormatError(
                    f"The checkpoint holds {key!r} twice, as {listed([each.name for each, _ in sources])}."
                )
            self._set(key, self._values(entry, key), entry.name)
        elif stored := _in_order_of_stack(sources):
            stack = _files.read(stored).to(self.device, self._type_of(key))
            self._set(key, stack.view(len(self.empty[key]), -1, stack.shape[-1]).detach(), entry.name)
        else:
            converter = copy.deepcopy(place.converter)
            for each, at in sources:
                converter.add_tensor(key, each.name, at.pattern, partial(self._values, each, key))
            with _naming(entry.name):
                made = converter.convert(key, model=self.model, config=self.model.config)
            for name, values in made.items():
                self._set(name, values[0] if isinstance(values, list) else values, entry.name)

    def trim(self) -> None:
        """Gives freed memory back to the system. glibc would keep it, as holes between the weights on the host."""
        if self.device.type == "cpu" and _malloc_trim:
            _malloc_trim(ctypes.c_size_t(0))

    def tie(self) -> None:
        """Ties what the config ties, unless the checkpoint holds both with different values."""
        tied, held = self.model.all_tied_weights_keys, dict(self.model.named_parameters(remove_duplicate=False))
        for target, source in tied.items():
            if source in held and held[source].is_meta and target in held:
                held[source] = held[target]
        for target, source in [*tied.items()]:
            if target in held and source in held and (held[target].is_meta or torch.equal(held[target], held[source])):
                for key in (source, target):
                    self._put(key, held[source])
            else:
                del tied[target]
        tensors = (*self.model.named_parameters(), *self.model.named_buffers())
        if missing := [name for name, tensor in tensors if tensor.is_meta]:
            raise FormatError(f"The checkpoint lacks {listed(missing)}.")

    def _check_unused(self, unused: Sources) -> None:
        """Refuses a tensor that would change one of the model's layers. Others may be of parts that it does without."""
        modules, layers = dict(self.model.named_modules()), {key.rpartition(".")[0] for key in self.layers}
        lost: list[str] = []
        extra: list[str] = []
        for entry, place in unused:
            if entry.name.endswith(".bias") and not _files.read([*entry.parts.values()]).any():
                continue  # GPTQ's files give every layer one
            matters = place.key.rpartition(".")[0] in (modules if entry.quantized else layers)
            (lost if matters else extra).append(entry.name)
        if lost:
            raise FormatError(f"{type(self.model).__name__} has no place for the checkpoint's {listed(lost)}.")
        if extra:
            warnings.warn(f"The model does not use the checkpoint's {listed(extra)}.", stacklevel=5)

    def _matrix(self, run: list[Entry], key: str, stacked: bool, turned: bool = False) -> quant.QuantizedMatrix:
        """Reads one quantised matrix, or the same one of every expert."""
        assert self.config is not None
        tensors = {}
        for short in dict.fromkeys(short for entry in run for short in entry.parts):
            if lacking := [entry.name.removesuffix("weight") + short for entry in run if short not in entry.parts]:
                raise FormatError(f"The checkpoint lacks {listed(lacking)}.")
            stack = _files.read([entry.parts[short] for entry in run]).to(self.device)
            stack = stack.mT.contiguous() if turned and stack.ndim == 4 else stack
            tensors[short] = stack if stacked else stack[0]
        names = (name.removesuffix(".weight") for name in (run[0].name, key))
        return quant.from_checkpoint(tensors, _configs.of_layer(self.config, *names))

    def _type_of(self, key: str) -> torch.dtype:
        return torch.float32 if any(pattern.search(key) for pattern in self.in_float32) else self.empty[key].dtype

    def _values(self, entry: Entry, key: str) -> Tensor:
        wanted = self._type_of(key)
        if entry.quantized:
            self.expanded.append(entry.name)
            with _naming(entry.name):
                return FrozenWeight(self._matrix([entry], key, False), wanted).to_dense()
        stored = entry.parts["weight"]
        if wanted.is_floating_point and stored.dtype not in _files.FLOATS:
            raise FormatError(f"{entry.name!r} is {stored.dtype}, and the checkpoint has no scales for it.")
        return _files.read([stored])[0].to(self.device, wanted).detach()

    def _set(self, key: str, values: Tensor, name: str) -> None:
        _check_shape(name, tuple(values.shape), tuple(self.empty[key].shape))
        self._put(key, values.contiguous())

    def _put(self, key: str, values: Tensor) -> None:
        path, _, attribute = key.rpartition(".")
        module = self.model.get_submodule(path)
        old = getattr(module, attribute)
        is_new = isinstance(old, nn.Parameter) and not isinstance(values, nn.Parameter)
        setattr(module, attribute, nn.Parameter(values, old.requires_grad) if is_new else values)


def _is_turned(layer: Layer, entry: Entry, place: Place) -> bool | None:
    """Says whether the file's codes are [input, output], or gives None if no kernel can take them either way."""
    if place.stacks_experts:
        return False if layer.is_stack else None
    turned = layer.is_stack and is_transposed(layer.module) and "blocks" not in entry.parts
    if place.converter is not None:
        first, *others = place.converter.operations
        if others or not isinstance(first, Transpose) or not layer.is_stack or "weight" not in entry.parts:
            return None
        turned ^= not first.check_dims or entry.parts["weight"].shape != layer.shape
    elif is_conv1d(layer.module) and "qweight" not in entry.parts:
        raise UnsupportedError(f"{entry.name!r} is of a Conv1D, and only GPTQ and AWQ say which way such a one lies.")
    return None if turned and not _has_square_blocks(entry) else turned


def _has_square_blocks(entry: Entry) -> bool:
    codes, scales = entry.parts.get("weight"), entry.parts.get("weight_scale_inv")
    if codes is None or scales is None or codes.dtype != "F8_E4M3":
        return False
    return scales.shape[1:] == tuple(ceil_div(side, 128) for side in codes.shape[1:])


def _runs(sources: Sources) -> list[list[Entry]]:
    """Sorts the entries of a stack into gate and up, or whatever else its converter joins."""
    _, first = sources[0]
    patterns = first.converter.source_patterns if first.converter else [None]
    return [[entry for entry, place in sources if place.pattern == pattern] for pattern in patterns]


def _in_order_of_stack(sources: Sources) -> list[Any]:
    """Lists dense experts' tensors as they lie in their stack, if that is all there is to it. This saves two copies."""
    _, place = sources[0]
    if not place.stacks_experts or any(entry.quantized for entry, _ in sources):
        return []
    dims = [getattr(each, "dim", None) for each in place.converter.operations]
    stored = [entry.parts["weight"] for expert in zip(*_runs(sources), strict=True) for entry in expert]
    (dtype, shape), *others = {(each.dtype, each.shape) for each in stored}
    return stored if dims in ([0], [0, 1]) and not others and dtype in _files.FLOATS and len(shape) == 2 else []


def _check_experts(key: str, sources: Sources, count: int) -> None:
    _, first = sources[0]
    for pattern, run in zip(first.converter.source_patterns, _runs(sources), strict=True):
        if not run:
            raise FormatError(f"The checkpoint lacks {pattern!r} for {key!r}.")
        if absent := set(range(count)) - {_names.expert_of(entry.name) for entry in run}:
            raise FormatError(f"The checkpoint lacks {listed([_names.for_expert(run[0].name, e) for e in absent])}.")
        if len(run) > count:
            raise FormatError(f"The checkpoint has {len(run)} experts for {key!r}, but config.json says {count}.")


def _check_shape(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise FormatError(f"{name!r} gives a tensor of shape {shape}, but by config.json the model's is {wanted}.")


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (InputError, re.error, RuntimeError) as error:  # the last is torch's, for tensors that cannot be joined
        kind = type(error) if isinstance(error, InputError) else FormatError
        raise kind(f"Cannot load {name!r}. {error}") from error
