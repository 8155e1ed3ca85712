"""One GEMM from named fields: a table's row, a JSON or YAML mapping, or a log line's flags."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from kirigemm.errors import FormatError
from kirigemm.workloads._values import element_type, flag, is_narrow, shown, transposed, whole
from kirigemm.workloads._workload import Gemm, Tally

Record = dict[str, Any]

_SPELLINGS = {
    "m": "m sizem",
    "n": "n sizen",
    "k": "k sizek",
    "batch": "batch b batchcount",
    "count": "count counts calls callcount numcalls",
    "name": "name layer label projection source",
    "dtype": "dtype datatype precision r",
    "in_dtype": "indtype",
    "a_type": "atype",
    "b_type": "btype",
    "q_dtype_w": "qdtypew",
    "w_dtype": "wdtype",
    "out_dtype": "outdtype dtypeout",
    "d_type": "",  # see `_field_name`
    "compute_type": "computetype",
    "x_layout": "xlayout",
    "w_layout": "wlayout",
    "bias": "bias biasvector",
    "scale_block": "scaleblock",
    "trans_a": "transa transposea",
    "trans_b": "transb transposeb",
    "a_transpose": "atranspose at",
    "b_transpose": "btranspose bt",
    "lda": "lda",
    "gpu": "gpu",
    "function": "function rocblasfunction f",
}
_FIELDS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_MAX_SPELLING_LENGTH = 80
_TYPE_IN_FUNCTION = re.compile(r"(?:^|_)([hsdcz])gemm")
_GEMM_FUNCTION = re.compile(r"matmul|gemm(?!t)", re.IGNORECASE)


def field_name(spelling: str) -> str | None:
    """What a heading or key stands for, whatever its case and punctuation, or a unit in brackets after it."""
    return _field_name(spelling) if len(spelling) <= _MAX_SPELLING_LENGTH else None


@functools.lru_cache(maxsize=512)
def _field_name(spelling: str) -> str | None:
    lower = spelling.lower().partition("(")[0].strip()
    return "d_type" if lower == "d_type" else _FIELDS.get(re.sub(r"[\W_]", "", lower))  # BLAS's D is the output


def record_of(pairs: Iterable[tuple[str, Any]]) -> Record:
    """The fields that are known and filled, under their own names."""
    record: Record = {}
    for key, value in pairs:
        name = field_name(key)
        if name is None or value is None or value == "":
            continue
        if name in record and name != "name" and str(record[name]) != str(value):
            raise FormatError(f"{name} is given twice, as {shown(record[name])} and {shown(value)}.")
        record.setdefault(name, value)
    return record


def note_unused(tally: Tally, keys: Iterable[str]) -> None:
    tally.unused(key for key in keys if key and not field_name(key))


def is_gemm(record: Record) -> bool:
    return bool(_GEMM_FUNCTION.search(str(record.get("function", "gemm"))))


def add_record(tally: Tally, record: Record, line: int, order: str | None, *, decimal_comma: bool = False) -> None:
    """Adds one entry of a list of shapes. Without `order`, its fields say whether it is column-major."""
    if not is_gemm(record):
        tally.skip("calls that are not GEMMs", line)
        return
    if "gpu" in record:
        tally.note("The entries name a GPU. All are added up, so one that is listed for two GPUs counts twice.")
    if order is None:
        if record.keys() & {"function", "lda", "a_transpose", "b_transpose"}:
            order = "column"
            tally.note("Read as column-major, as BLAS and DeepBench write: the file's m is N here, and its n is M.")
        elif record.keys() & {"trans_a", "trans_b"} and "in_dtype" not in record:  # which is tritonBLAS's
            raise FormatError(
                "With transA and transB, m may be the tokens or, as in BLAS, the output features. "
                "Pass --order row or --order column."
            )
    gemm, count = call_of(record, column_major=order == "column", decimal_comma=decimal_comma)
    tally.add(gemm, count, str(record.get("name", "")))


def call_of(record: Record, *, column_major: bool, decimal_comma: bool = False) -> tuple[Gemm, int]:
    m, n, k, batch, count, scale_block = (
        whole(name, record.get(name, default), decimal_comma=decimal_comma)
        for name, default in (("m", None), ("n", None), ("k", None), ("batch", 1), ("count", 1), ("scale_block", 0))
    )
    in_function = _TYPE_IN_FUNCTION.search(str(record.get("function", "")))
    common = _first(record, "in_dtype", "dtype") or (in_function and in_function[1])
    a = element_type(_first(record, "a_type", "q_dtype_w") or common)  # AITER quantizes both operands alike
    b = element_type(_first(record, "b_type", "w_dtype", "q_dtype_w")) or a
    implied = element_type(common) or a
    out = element_type(_first(record, "out_dtype", "d_type")) or (None if is_narrow(implied) else implied)
    if a == b == "fp32" and re.search("[xt]f32", str(record.get("compute_type")).lower()):
        a = b = "tf32"
    # In BLAS's letters, TN has k contiguous in both operands. tritonBLAS keeps that meaning without the swap.
    trans_a, trans_b = _first(record, "trans_a", "a_transpose"), _first(record, "trans_b", "b_transpose")
    a_layout = "mk" if trans_a is None or transposed("transA", trans_a) else "km"
    b_layout = "kn" if trans_b is not None and transposed("transB", trans_b) else "nk"
    layouts = _layout(record, "x_layout", a_layout), _layout(record, "w_layout", b_layout)
    gemm = Gemm(m, n, k, batch, a, b, out, *layouts, flag("bias", record.get("bias", False)), scale_block)
    return gemm.swapped() if column_major else gemm, count


def _first(record: Record, *names: str) -> Any:
    return next((record[name] for name in names if name in record), None)


def _layout(record: Record, name: str, default: str) -> str:
    layout = str(record.get(name, default)).lower()
    if layout not in (default, default[::-1]):
        raise FormatError(f"{name} is {shown(layout)}, but must be {default} or {default[::-1]}.")
    return layout
