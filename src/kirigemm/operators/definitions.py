"""This defines the operator that multiplies, whose arguments are a `Call` in a schema's types."""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from kirigemm.activation import Activation
from kirigemm.dispatch import multiply, warm
from kirigemm.dispatch.call import ARRAYS, FACTORS, FLAGS, SLOTS, Call, record
from kirigemm.errors import InputError
from kirigemm.kernels import families
from kirigemm.kernels.gemm import Role
from kirigemm.operators.encoded import Form
from kirigemm.runtime.eager import eager

STAND_INS = (FakeTensor, FunctionalTensor)
FLOATS_BY_NAME = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FLOATS = tuple(FLOATS_BY_NAME.values())

TENSORS = tuple(name for name in ARRAYS if name != "out")
NUMBERS = {name: f"{name}_number" for name in FACTORS}  # each factor's field if it is a number, which is otherwise 1

_SCHEMA = {
    **{name: "Tensor" if SLOTS[name].role is Role.INPUT else "Tensor?" for name in TENSORS},
    **dict.fromkeys(NUMBERS.values(), "float"),
    **dict.fromkeys(FLAGS, "bool"),
    "out_dtype": "ScalarType",
    "activation": "str?",
    "activation_threshold": "float",
    "activation_bound": "float",
    "activation_scale": "float",
    "config": "str?",  # as a literal: its class's name, and its fields
    "encoded": "str?",  # the name of the operand that holds a sparse or quantised matrix's bytes; its `Form` follows
    "encoding": "str",
    "encoded_shape": "int[]",
    "encoded_transposed": "bool",
}
_Fields: Any = record("Arguments", tuple(_SCHEMA))


class Arguments(_Fields):  # type: ignore[misc]
    """These are the arguments of `kirigemm::multiply`."""

    __slots__ = ()

    def operands(self) -> tuple[Any, Any]:
        """Gives `a` and `b`, with an encoded one as its matrix."""
        if self.encoded is None:
            return self.a, self.b
        form = Form(self.encoding, self.encoded_shape, self.encoded_transposed)
        return (form.around(self.a), self.b) if self.encoded == "a" else (self.a, form.around(self.b))

    def call(self) -> Call:
        fields = {name: getattr(self, name) for name in _PASSED_ON}
        for name, field in NUMBERS.items():
            if (number := getattr(self, field)) != 1:
                fields[name] = number
        fields["a"], fields["b"] = self.operands()
        numbers = (self.activation_threshold, self.activation_bound, self.activation_scale)
        fields["activation"] = activation_of(self.activation, *numbers)
        return Call(**fields, config=self.config and config_of(self.config))


_PASSED_ON = (*TENSORS, *FLAGS, "out_dtype")

_library = torch.library.Library("kirigemm", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    f"multiply({', '.join(f'{kind} {name}' for name, kind in _SCHEMA.items())}) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def is_recorded(tensors: Sequence[Tensor]) -> bool:
    """Tells whether only the operator will do: a tracer is at work, or a tensor has no values."""
    return warm.is_traced() or any(type(tensor) in STAND_INS or tensor.is_meta for tensor in tensors)


def run(call: Call) -> Any:
    """Launches a call for which autocast has nothing left to do."""
    if torch._C._is_any_autocast_enabled():  # under which the warm way may decline
        with torch._C._DisableAutocast():
            return _run(call)
    return _run(call)


def _run(call: Call) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _hidden_run(call)
    y = warm.readers[type(call)].run(warm.tables[type(call)], call)
    return _cold(call) if y is None else y


_hidden_run = torch._compile._disable_dynamo(_run)  # unlike torch.compiler.disable, it imports nothing yet
_cold = eager(multiply.cold)


def _multiply(*values: Any) -> Any:
    return run(Arguments(*values).call())


def check_one_device(first: Tensor, values: Sequence[Any]) -> None:
    """One tensor on the meta device is enough to make a call fake, and real operands would get an unwritten result."""
    for tensor in values:
        if isinstance(tensor, Tensor) and tensor.device != first.device and not (tensor.ndim == 0 and tensor.is_cpu):
            raise InputError(f"One argument is on {first.device} but another is on {tensor.device}; move one of them.")


def _fake_multiply(*values: Any) -> Tensor:
    """Gives a fake result, and checks only what that rests on. The rest is checked when the graph runs."""
    given = Arguments(*values)
    check_one_device(given.a, values)
    a, b = (tuple(operand.shape) for operand in given.operands())
    if not a or not b:
        raise InputError("An operand is a scalar, but must have at least one dimension.")
    k, columns = (b[-1], b[-2:-1]) if given.linear or len(b) == 1 else (b[-2], b[-1:])
    if a[-1] != k:
        raise InputError(f"Cannot multiply shape {a} by shape {b}: they sum over {a[-1]} and {k} elements.")
    batch = torch.broadcast_shapes(a[:-2], b[:-2])  # type: ignore[no-untyped-call]
    y: Tensor = given.a.new_empty((*batch, *a[-2:-1], *columns), dtype=given.out_dtype)
    return y


@functools.lru_cache(maxsize=256)
def activation_of(name: str | None, threshold: float, bound: float, scale: float) -> Activation | None:
    return None if name is None else Activation(name, threshold=threshold, bound=bound, scale=scale)


@functools.lru_cache(maxsize=256)
def config_of(literal: str) -> Any:
    class_name, fields = ast.literal_eval(literal)
    for family in map(families.named, families.NAMES):
        if family.Config.__name__ == class_name:
            return family.Config(**dict(fields))
    return literal  # for the multiply to refuse


_library.impl("multiply", _multiply, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("kirigemm::multiply", _fake_multiply, lib=_library)
