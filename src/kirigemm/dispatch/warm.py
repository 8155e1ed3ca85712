"""A call on torch tensors that is like an earlier one takes a short way: one native call, with one look-up.

The native side decides nothing. Its key holds every fact of the arguments that the checks and the lowering read, and
it declines whatever is unusual, so the general path stays the one place that accepts or refuses a call.

A call that differs from an earlier one only in its count of rows misses that key, but finds a second one, which leaves
the count out. There lies a function that makes the plan from what the earlier call settled.
"""

import contextlib
import math
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from kirigemm import _native, settings
from kirigemm.dispatch.call import ENCODED, FIELDS, Call
from kirigemm.dispatch.operands import Checked
from kirigemm.kernels.gemm import Slot
from kirigemm.lowering import folding, new_m
from kirigemm.lowering.bind import Bound
from kirigemm.lowering.product import Product
from kirigemm.lowering.steps import Lowering
from kirigemm.problem import MAX_SIZE
from kirigemm.runtime.arrays import TorchArray, bump_version
from kirigemm.runtime.eager import eager

CAPACITY = 32768  # a few weights, each at every batch size that a server sees

Table = OrderedDict[object, object]

# Each kind of call has a table, and a native reader. Its `run` takes a table and a call, or a plain tuple of the call's
# fields, and gives the result or None.
tables = {kind: Table() for kind in FIELDS}
readers = {
    kind: _native.WarmCalls(tuple(slots), flags, choices, ENCODED, settings.scoped, settings.process)
    for kind, (slots, flags, choices) in FIELDS.items()
}
plans, run = tables[Call], readers[Call].run


def is_traced() -> bool:
    """Tells whether torch.compile or a dispatch mode is recording. Either would miss a launch from `run`."""
    torch = sys.modules.get("torch")
    return torch is not None and (torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() > 0)


def remember(table: Table, call: Call, checked: Checked, launches: Bound) -> None:
    """Lets `run` serve calls like this one."""
    if not isinstance(checked.like, TorchArray):
        return
    reader = readers[type(call)]
    if not reader.knows_torch:
        _meet_torch(reader)
    key = reader.key(call)
    if key is not None and key not in table:
        _enter(table, key, _planner(checked, checked.like)(launches, checked.shape))


def remember_at_any_m(call: Call, checked: Checked, lowering: Lowering) -> None:
    """Lets `run` serve calls like this one but for the leading sizes of `a`, if one matrix serves all its rows."""
    like, found = checked.like, readers[Call].key_at_any_m(call)
    if found is None or not isinstance(like, TorchArray) or like.device is None or len(call.b.shape) != 2:
        return
    key, growing = found
    if key in plans or checked.product.is_empty:
        return
    assert isinstance(checked.product, Product)
    product = folding.simplified(checked.product)
    if product.batch_shape or not _only_these_grow({checked.slots[name] for name in growing}, checked, product):
        return
    bound_at, planned, n = new_m.binder(product, lowering, like.device), _planner(checked, like), product.n
    has_block_scales = Slot.X_SCALES in product.views

    def plan_at_new_m(key: object, a: Any, scale_a: Any) -> _native.WarmPlan | None:
        *leading, _ = a.shape
        if (m := math.prod(leading)) > MAX_SIZE:
            return None
        plan = planned(bound_at(m, scale_a.stride(-1) if has_block_scales else 0), (*leading, n))
        _enter(plans, key, plan)
        return plan

    _enter(plans, key, eager(plan_at_new_m))


def clear() -> None:
    for table in tables.values():
        table.clear()


def _only_these_grow(growing: set[Slot], checked: Checked, product: Product) -> bool:
    """Tells whether the operands with an entry for each row are just those whose rows the key leaves out."""
    for slot, array in checked.arrays.items():
        row_stride, column_stride = product.views[slot].strides
        fits_any_m = not row_stride and math.prod(array.shape) == (product.n if column_stride else 1)
        if slot is not Slot.W and not (row_stride if slot in growing else fits_any_m):
            return False
    return product.k > 0


def _planner(checked: Checked, like: TorchArray) -> Callable[[Bound, tuple[int, ...]], _native.WarmPlan]:
    """Gives a function from launches and the result's shape to their plan. It holds no operands."""
    slots = [*map(int, checked.slots.values()), int(Slot.SCALARS), int(Slot.WORKSPACE)]
    new_out = None if Slot.OUT in checked.arrays else like.allocators(checked.product.kind.out.array_name)
    new_scratch = like.allocators("uint8")

    def plan(launches: Bound, shape: tuple[int, ...]) -> _native.WarmPlan:
        scratch = new_scratch((launches.scratch_bytes,)) if launches.scratch_bytes else None
        return _native.WarmPlan(launches.sequence, slots, new_out and new_out(shape), scratch)

    return plan


def _enter(table: Table, key: object, entry: object) -> None:
    table[key] = entry
    # The oldest goes, used or not: keeping the order of use would cost every warm call more than it ever saved.
    while len(table) > CAPACITY:
        with contextlib.suppress(KeyError):  # another thread may be evicting too
            table.popitem(last=False)


def _meet_torch(reader: _native.WarmCalls) -> None:
    torch = sys.modules["torch"]
    if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        reader.meet_torch(
            tensor_type=torch.Tensor,
            parameter_type=torch.nn.Parameter,
            is_grad_enabled=torch.is_grad_enabled,
            is_autocast_enabled=torch._C._is_any_autocast_enabled,
            autocast_type=torch.get_autocast_dtype,
            tracing_state=torch._C._get_tracing_state,
            forward_ad=vars(torch.autograd.forward_ad),
            bump_version=bump_version,
        )
