"""Shows each layer all of its calibration inputs at once, as the layers pruned before it make them.

Every batch runs through the model once, on a thread of its own, and pauses at each layer that is still to be pruned.
So nothing need be known of how the model's blocks fit together. Only one thread runs at a time.
"""

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kirigemm.errors import InputError, InputTypeError, UnsupportedError
from kirigemm.torch._survey import Layer

MAX_BATCHES = 1024

Batch = tuple[tuple[Any, ...], dict[str, Any]]  # the model's arguments


def read_batches(calibration: Any) -> list[Batch]:
    batches: list[Batch] = []
    one = isinstance(calibration, Tensor | Mapping | str) or not isinstance(calibration, Iterable)
    for batch in [calibration] if one else calibration:
        if len(batches) == MAX_BATCHES:
            raise UnsupportedError(f"calibration has over {MAX_BATCHES:,} batches. Give fewer, or larger ones.")
        if isinstance(batch, Mapping):
            batches.append(((), dict(batch)))
        elif isinstance(batch, Tensor | tuple | list):
            batches.append(((batch,) if isinstance(batch, Tensor) else tuple(batch), {}))
        else:
            raise InputTypeError(
                f"A calibration batch is a tensor, or the model's arguments in a tuple or a dict, "
                f"not {type(batch).__name__}. Text goes through the model's tokenizer first."
            )
    if not batches:
        raise InputError("calibration has no batches.")
    return batches


def calibrate(
    model: nn.Module,
    batches: Sequence[Batch],
    layers: Sequence[Layer],
    visit: Callable[[Layer, Iterator[Tensor]], None],
) -> None:
    """Calls `visit` on each layer that the batches reach, with its inputs as [tokens, k], before it first runs."""
    pending = dict.fromkeys(layers)
    runs = {}

    def forward(layer: Layer, *arguments: Any, **keywords: Any) -> Any:
        run = runs.get(threading.current_thread())
        if run is not None and layer in pending:
            run.pause(layer, *arguments, *keywords.values())
        return type(layer.module).forward(layer.module, *arguments, **keywords)  # its class may be new by now

    with contextlib.ExitStack() as undo:
        _evaluating(model, undo)
        for layer in layers:
            vars(layer.module)["forward"] = functools.partial(forward, layer)
            undo.callback(vars(layer.module).pop, "forward")
        for batch in batches:
            run = _Run(model, batch, layers[0].module.get_parameter("weight").device)
            runs[run.thread] = run
            undo.callback(run.stop)
            run.start()
        while reached := {run.layer for run in runs.values() if run.layer}:
            # Batches part ways in a mixture of experts. The earliest layer goes first, so that they meet again.
            layer = next(layer for layer in pending if layer in reached)
            waiting = [run for run in runs.values() if run.layer is layer]
            visit(layer, (run.tokens() for run in waiting))
            del pending[layer]
            for run in waiting if pending else ():
                run.resume()
            if not pending:
                break


def _evaluating(model: nn.Module, undo: contextlib.ExitStack) -> None:
    for module in model.modules():
        undo.callback(setattr, module, "training", module.training)
    model.eval()
    # nn.TransformerEncoderLayer's fused path never calls its layers.
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)


class _Stopped(BaseException):
    """Unwinds a paused run, past any `except Exception` in the model."""


class _Run:
    """One batch's way through the model."""

    def __init__(self, model: nn.Module, batch: Batch, device: torch.device) -> None:
        entry = next(model.parameters()).device
        self._arguments, self._keywords = tree_map_only(Tensor, lambda tensor: tensor.to(entry), batch)
        if "use_cache" in inspect.signature(model.forward).parameters:
            self._keywords.setdefault("use_cache", False)  # or it would hold every layer's keys and values
        self.layer: Layer | None = None  # where it is paused
        self._input: Tensor | None = None
        self._error: BaseException | None = None
        self._stopping = False
        self._go, self._halted = threading.Semaphore(0), threading.Semaphore(0)
        # torch keeps these for each thread.
        kind = device.type
        modes = [torch.no_grad(), torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))]
        modes += [torch.cuda.stream(torch.cuda.current_stream(device))] if kind == "cuda" else []
        self.thread = threading.Thread(target=contextvars.copy_context().run, args=(self._main, model, modes))

    def start(self) -> None:
        self.thread.start()
        self._wait()

    def resume(self) -> None:
        self._go.release()
        self._wait()

    def stop(self) -> None:
        self._stopping = True
        self._go.release()
        if self.thread.is_alive():
            self.thread.join()

    def pause(self, layer: Layer, x: Tensor) -> None:
        """On the run's own thread."""
        self.layer, self._input = layer, x
        self._halted.release()
        self._go.acquire()
        self.layer = self._input = None
        if self._stopping:
            raise _Stopped

    def tokens(self) -> Tensor:
        """The input at which it is paused, without the padding that an attention mask marks."""
        x, mask = self._input, self._keywords.get("attention_mask")
        assert x is not None
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape == x.shape[:-1] and not mask.is_floating_point():
            return x[mask.to(x.device, torch.bool)]
        return x.reshape(-1, x.shape[-1])

    def _wait(self) -> None:
        self._halted.acquire()
        if self._error is not None:
            raise self._error

    def _main(self, model: nn.Module, modes: list[Any]) -> None:
        try:
            with contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                model(*self._arguments, **self._keywords)
        except _Stopped:
            pass
        except BaseException as error:
            self._error = error
        self._halted.release()
