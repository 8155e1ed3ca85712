"""The short way for a call on torch tensors that is like an earlier one: one native call, with one look-up.

The native side decides nothing. Its key holds every fact of the operands that the checks and the plan read, and it
declines whatever is unusual, so the general path stays the one place that accepts or refuses a call.
"""

import contextlib
import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from kirigemm import _native
from kirigemm.plan import Plan
from kirigemm.runtime.arrays import TorchArray, bump_version
from kirigemm.sparse import SparseMatrix

CAPACITY = 32768  # a few weights, each at every batch size that a server sees

_plans: OrderedDict[object, _native.WarmPlan] = OrderedDict()
_calls = _native.WarmCalls(_plans, SparseMatrix)

run = _calls.run


def remember(arguments: tuple[Any, ...], plan: Plan, like: TorchArray, new_shapes: Sequence[tuple[int, ...]]) -> None:
    """Lets `run(*arguments)` serve calls like this one, which has passed every check.

    `new_shapes` are those of the arrays to allocate for each call: the result unless it is given, then the scratch.
    """
    if not _calls.knows_torch:
        torch = sys.modules["torch"]
        if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            return
        _calls.meet_torch(
            tensor_type=torch.Tensor,
            parameter_type=torch.nn.Parameter,
            is_grad_enabled=torch.is_grad_enabled,
            tracing_state=torch._C._get_tracing_state,
            forward_ad=vars(torch.autograd.forward_ad),
            bump_version=bump_version,
        )
    key = _calls.key(*arguments)
    if key is None or key in _plans:
        return
    _plans[key] = _native.WarmPlan([like.allocator(shape) for shape in new_shapes], plan.steps)
    # The oldest goes, used or not: keeping the order of use would cost every warm call more than it ever saved.
    while len(_plans) > CAPACITY:
        with contextlib.suppress(KeyError):  # another thread may be evicting too
            _plans.popitem(last=False)


def clear() -> None:
    _plans.clear()
