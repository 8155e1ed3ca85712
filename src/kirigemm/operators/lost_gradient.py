"""A matrix that was compressed or quantised from a trainable weight passes it no gradient, so its backward pass raises.

Only a result that requires grad anyway is guarded. To make others require it would break programs that only infer,
which go on to `numpy()`, `out=` or a plan. runtime/frozen_copies.py catches those at the optimizer.
"""

from typing import Any

import torch
from torch import Tensor

from kirigemm.errors import UnsupportedError
from kirigemm.runtime.frozen_copies import LOST_GRADIENT


def guarded(y: Tensor) -> Any:
    return _Guard.apply(y) if y.requires_grad else y  # type: ignore[no-untyped-call]


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        return y.detach()  # `y` itself would come out as a view that cannot be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        # A compiler traces this along with the forward pass, so an operator raises, and only once it runs.
        return torch.ops.kirigemm.refuse_gradient.default(gradient)


def _refuse(gradient: Tensor) -> Tensor:
    raise UnsupportedError(LOST_GRADIENT)


_library = torch.library.Library("kirigemm", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "refuse_gradient(Tensor gradient) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,)
)
_library.impl("refuse_gradient", _refuse, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("kirigemm::refuse_gradient", lambda gradient: torch.empty_like(gradient), lib=_library)
