"""An optimizer's step raises if it would pass over a weight whose gradient a compressed or quantised copy cut off.

A product with such a copy is a constant unless another argument requires grad, so no backward pass may reach it.
"""

import functools
from typing import Any

from kirigemm.errors import UnsupportedError
from kirigemm.runtime.arrays import Array

LOST_GRADIENT = (
    "A sparse or quantised matrix was made from a weight that requires grad, and that gradient would be lost. "
    "To keep the weight frozen, pass w.detach() to compress or quantize. To train it, multiply by w or by "
    "kirigemm.sparse.prune(w), and compress or quantise it afterwards."
)
_MARK = "_kirigemm_copied"


def cuts_gradient(weight: Array) -> bool:
    """Says whether autograd follows a weight that is being copied, and marks the parameters that it comes from."""
    if not weight.tracks_grad():
        return False
    _watch_optimizers()
    nodes, seen = [weight.owner.view_as(weight.owner).grad_fn], {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
            if hasattr(node, "variable"):
                setattr(node.variable, _MARK, True)
    return True


@functools.cache
def _watch_optimizers() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(_check_step)


def _check_step(optimizer: Any, *_: object) -> None:
    """Runs after the step, since a closure computes the gradients within it."""
    marked = [each for group in optimizer.param_groups for each in group["params"] if vars(each).pop(_MARK, False)]
    if any(each.requires_grad and each.grad is None for each in marked):
        raise UnsupportedError(LOST_GRADIENT)
