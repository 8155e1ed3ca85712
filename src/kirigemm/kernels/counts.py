"""Every family describes its kernels to the model in this one record, which holds counts and no rates."""

import enum
import math
from typing import NamedTuple

from kirigemm.problem import Kind


class Loop(enum.IntEnum):
    """Names the multiply loops. A card's constants give each its own overheads."""

    THREAD = 0  # no matrix instruction
    WARP = 1  # operands go from shared memory through registers: mma.sync, MFMA, WMMA
    WARPGROUP = 2  # the tensor cores read shared memory themselves (wgmma, tcgen05), and the same warps load
    SPECIALISED = 3  # the same, but another warp loads through TMA
    SPARSE = 4  # the same, with 2:4's metadata
    SCALING = 5  # the same, and each block's sums are scaled as they are added in fp32
    UNPACKING = 6  # the weight is unpacked into registers, and only x is read by the tensor cores
    LIBRARY = 7  # a vendor's kernel, whose overheads are fitted to public timings


class Reduction(enum.IntEnum):
    """Says how the partial sums of a split of k meet."""

    CLUSTER = 0  # in the shared memory of one cluster
    KERNEL = 1  # in a workspace, which a second kernel adds up
    ATOMIC = 2  # in the output, which another kernel has cleared
    LAST = 3  # in a workspace, which the last CTA to arrive adds up
    LAST_WAVE = 4  # as with KERNEL, but only the last wave is split, as deeply as fills the card


class Counts(NamedTuple):
    """Holds the work of one CTA. A step is one stage along k, and a unit is the work of one cluster."""

    loop: Loop
    tile_m: int
    tile_n: int
    step_k: int
    warps: int  # that multiply

    # The grid
    places: int  # for units on the card, at one CTA to an SM
    ctas_per_sm: int

    # A step
    stages: int
    held_stages: int  # that are being multiplied, and so cannot be loaded
    multiply_cycles: float  # at the instruction's peak rate, with any padding
    operand_bytes: float  # that pass through shared memory on their way to the multiplies
    x_run_bytes: float  # of a tile, that are contiguous in memory
    w_run_bytes: float
    energy_share: float  # of a multiply-add, beside a dense one in 16 bits
    instructions: float = 0  # that each warp issues beside its multiplies
    uncached_instructions: float = 0  # of each warp, in a loop that is too long for the instruction cache
    waited_share: float = 0  # of the multiplies, the part during which a warp can do nothing else
    load_requests: float = 0  # that the warps make together; 0 with TMA
    scattered_lines: float = 0  # that they look up, beyond those that their bytes fill
    conflict_bytes: float = 0  # what bank conflicts add to the writes to shared memory
    late_loads: float = 0  # round trips that a step waits for, because they are not issued ahead
    spilled_registers: int = 0  # of each thread
    repeats_rows: bool = False  # an edge tile loads other rows in place of those past the edge
    gathers_rows: bool = False  # two warps copy the rows of x through an index, in place of TMA

    # A tile's stores
    deferred_rounds: int = 0  # a warpgroup's TMA stores that run during the next tile
    prompt_rounds: int = 0  # and those that run before it
    buffer_waits: int = 0  # rounds that wait for the buffer of an earlier one
    turns_output: bool = False
    out_run_bytes: float = math.inf  # of a row, that reach L2 together
    exchanged_bytes: float = 0  # through shared memory, among warps that divide each step

    # The scheduler
    split_k: int = 1  # 0 for as deep a split as fills the card
    reduction: Reduction = Reduction.CLUSTER
    cluster_ctas: int = 1
    cluster_m: int = 1  # CTAs along m, which share each load of w
    cluster_n: int = 1
    is_persistent: bool = False  # a CTA loads its next tile while it stores the last
    is_dependent: bool = False  # it starts while the kernel before it still runs
    group_m: int = 0  # the height of a raster group, in tiles; 0 for the one that loads least
    rasters_m: bool = False  # its config gives a raster group's width along m, and not along n
    chiplet_order: bool = False  # tiles are renumbered, so that each chiplet gets neighbours

    # The shapes on which it is worth running
    least_m: int = 0
    least_n: int = 0
    least_k: int = 0
    least_units: float = 0
    most_units: float = math.inf
    outgrown_m: int = 0  # past all three of these, a larger tile is better
    outgrown_n: int = 0
    outgrown_units: float = math.inf
    needs_misalignment: bool = False  # some input's rows must not start on cache lines


def energy_share(kind: Kind) -> float:
    """Takes a multiply-add's energy to follow its width, and a zero's to be nothing."""
    return kind.x.bits / 16 / (1 + kind.sparse)


# Why a shape rejects a kernel, in the order of `Rejection` in native/pricing/grid.h.
REJECTIONS = (
    None,
    "a smaller tile or cluster covers as much of the output",
    "k is too short to give each CTA of the split two stages",
    "so large a tile or cluster leaves most of the card idle",
    "the tiles fill the card well enough without it",
    "a larger tile fills the card and loads less",
    "it pays only where rows straddle cache lines",
)
