"""A family describes a plain tiled kernel to the model here: one CTA to a tile of the output, stepping along k."""

from typing import Literal, NamedTuple

# "warp": operands go from shared memory through registers (mma.sync, MFMA, WMMA).
# "warpgroup": the tensor cores read shared memory themselves (wgmma, tcgen05).
# "thread": no matrix instruction.
Multiplier = Literal["warp", "warpgroup", "thread"]

# How a split's partial sums meet.
# "atomic": they are added to the output, which another kernel has cleared.
# "kernel": they go to a workspace, which another kernel adds up.
# "last": they go to a workspace, which the last CTA to arrive adds up.
# "last_wave": as with "kernel", in as many slices as fill `max_ctas`. It is only for tiles too few to do that.
Reduction = Literal["atomic", "kernel", "last", "last_wave"]


class Tiled(NamedTuple):
    """Holds all that the model knows of a kernel. The family counts; the model works out occupancy, spills and time."""

    block_m: int
    block_n: int
    block_k: int
    warps: int  # of the card's own width
    stages: int  # 1: a step waits for its own loads. Otherwise loads run `stages - 1` steps ahead
    smem_bytes: int
    registers: int  # that a thread wants; what the card cannot give it spills
    multiplier: Multiplier = "warp"
    warps_m: int = 0  # the warps' grid is this by the rest; 0 for the grid that reads least shared memory
    instruction: tuple[int, int, int] = (0, 0, 0)  # m, n and k; zeros for the card's smallest
    split_k: int = 1
    reduction: Reduction = "kernel"
    group_m: int = 1  # tiles run down bands of this many rows of tiles; 0 for the bands that load least
    chiplet_order: bool = False  # tiles are renumbered, so that each chiplet gets neighbours
    x_load_bytes: int = 16  # what one thread loads at once
    w_load_bytes: int = 16
    repeats_rows: bool = False  # an edge tile wraps round and reads rows from L2 again, rather than mask its loads
    waits_for_multiplies: bool = False  # a warpgroup issues no loads until its step's multiplies are done
    max_ctas_per_sm: int = 0  # a limit beyond those of registers, threads and shared memory; 0 for none
    max_ctas: int = 0  # a persistent kernel's grid, whose CTAs take tiles in turn; 0 for a CTA to each tile
    warps_k: int = 1  # warps of one CTA that divide each step, and add up their sums in shared memory at the end
    late_loads: float = 0  # round trips that a step waits for, whatever the stages, if an operand is not loaded ahead
    # Where a family knows its machine code better than the tile tells. These are of a step, over all the warps.
    read_bytes: float = 0  # that the multiplies take from shared memory
    instructions: float = 0  # other than multiplies and loads from memory
    conflict_bytes: float = 0  # what bank conflicts add to the writes to shared memory
    scattered_lines: float = 0  # that loads look up, beyond those that their bytes fill
    revisited_bytes: float = 0  # of those lines, which L1 must keep from one load to the next
    uncached_instructions: float = 0  # of each warp, in a loop that is too long for the instruction cache
    is_library: bool = False  # it stands for a vendor's kernel
    uses_tma: bool = False  # another warp loads and stores, and the CTAs are persistent
    in_fp32: bool = False  # narrower elements are widened, and multiplied at the rate of fp32
    least_k: int = 0  # on which it is worth running

    def __str__(self) -> str:
        split = f", split-K {self.split_k}" * (self.split_k > 1)
        return f"{self.block_m}x{self.block_n}x{self.block_k}, {self.warps} warps, {self.stages} stages{split}"
