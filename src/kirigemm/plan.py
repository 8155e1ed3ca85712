"""Turns a problem and its operands' layouts into the launches that compute it. A plan holds no operands."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kirigemm import cards, selection
from kirigemm.bind import bind
from kirigemm.kernels import hopper, staging
from kirigemm.kernels.staging import Dim, Direction
from kirigemm.problem import Problem
from kirigemm.runtime.launcher import Launcher

ALIGNMENT_BYTES = 16  # TMA's rule for addresses and row strides
FIRST_SCRATCH_SLOT = 3  # after the two inputs and the result
_ROW_MULTIPLE = ALIGNMENT_BYTES // 2  # the same rule, in 16-bit elements
_ROW_STRIDE_LIMIT = 2**39  # TMA's strides are below 2^40 bytes
_CACHED_PLANS = 1024


class Matrix(NamedTuple):
    """An operand seen as rows and columns: everything about its memory that a plan depends on."""

    slot: int  # its place among the addresses of a call
    rows: tuple[Dim, ...]  # outermost first; see `merged`
    columns: Dim
    aligned: bool  # its address is a multiple of ALIGNMENT_BYTES


@dataclass(slots=True)
class Plan:
    steps: list[tuple[Launcher, tuple[int, ...]]] = field(default_factory=list)  # with the slots of their operands
    scratch_shapes: list[tuple[int, int]] = field(default_factory=list)  # of the problem's element type

    def run(self, stream: int, addresses: Sequence[int]) -> None:
        """`addresses` are those of the two inputs, the result, and one new array for each of `scratch_shapes`."""
        for launcher, slots in self.steps:
            launcher(stream, *(addresses[slot] for slot in slots))


def merged(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    """The fewest dimensions that visit the same elements in the same order: none at all for a single element."""
    fewest: list[Dim] = []
    for size, stride in dims:
        if fewest and size != 1 and fewest[-1][1] == size * stride:
            fewest[-1] = (fewest[-1][0] * size, stride)
        elif size != 1:
            fewest.append((size, stride))
    return tuple(fewest)


@functools.lru_cache(maxsize=_CACHED_PLANS)
def make_plan(problem: Problem, device: int, x: Matrix, w: Matrix, out: Matrix, config: hopper.Config | None) -> Plan:
    """The plan for `out[m, n] = x[m, k] @ w[n, k].T`, with its kernels compiled and loaded. Callers share it.

    Of a sparse `w` only the slot counts. Without `config`, the model picks one.
    """
    plan = Plan()
    if problem.m == 0 or problem.n == 0:
        return plan
    gpu = cards.present_gpu(device)  # refuses a card that is not Hopper

    def copy(direction: Direction, matrix: Matrix, packed_slot: int) -> None:
        launch = staging.launch(direction, matrix.rows, matrix.columns, _pitch(matrix))
        plan.steps.append((bind(launch, device), (matrix.slot, packed_slot)))

    def scratch_for(matrix: Matrix, height: int) -> Matrix:
        slot = FIRST_SCRATCH_SLOT + len(plan.scratch_shapes)
        plan.scratch_shapes.append((height, _pitch(matrix)))
        return Matrix(slot, ((height, _pitch(matrix)),), (matrix.columns[0], 1), aligned=True)

    def readable(matrix: Matrix, height: int) -> Matrix:
        if _tma_can_read(matrix):
            return matrix
        packed = scratch_for(matrix, height)
        copy(Direction.PACK, matrix, packed.slot)
        return packed

    if problem.k == 0:
        copy(Direction.ZERO, out, out.slot)
        return plan

    x = readable(x, problem.m)
    w = w if problem.sparse else readable(w, problem.n)
    result = out if _kernel_can_write(out) else scratch_for(out, problem.m)
    launch = hopper.launch(
        problem,
        selection.select(problem, gpu).config if config is None else config,
        gpu,
        x_stride=_row_stride(x),
        w_stride=_row_stride(w),
        out_strides=_out_strides(result),
        out_aligned=result.aligned,
    )
    plan.steps.append((bind(launch, device), (x.slot, w.slot, result.slot)))
    if result is not out:
        copy(Direction.UNPACK, out, result.slot)
    return plan


def _pitch(matrix: Matrix) -> int:
    return -(-matrix.columns[0] // _ROW_MULTIPLE) * _ROW_MULTIPLE


def _row_stride(matrix: Matrix) -> int:
    # A lone row has no stride of its own, so any legal one will do.
    return matrix.rows[0][1] if matrix.rows else _pitch(matrix)


def _tma_can_read(matrix: Matrix) -> bool:
    (width, column_stride), row_stride = matrix.columns, _row_stride(matrix)
    legal_rows = len(matrix.rows) <= 1 and width <= row_stride < _ROW_STRIDE_LIMIT and row_stride % _ROW_MULTIPLE == 0
    return matrix.aligned and legal_rows and (column_stride == 1 or width == 1)


def _out_strides(matrix: Matrix) -> tuple[int, int]:
    width, column_stride = matrix.columns
    column_stride = column_stride if width > 1 else 1
    return (matrix.rows[0][1] if matrix.rows else width * column_stride, column_stride)


def _kernel_can_write(matrix: Matrix) -> bool:
    return len(matrix.rows) <= 1 and min(_out_strides(matrix)) > 0
