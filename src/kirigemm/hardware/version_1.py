"""Migrates the constants of a version 1 profile, which had a table for each of two models.

A constant that has a successor scales it: the new value is the new default, times the old value over the old default.
So a card that was calibrated to be a tenth slower in some respect stays so. The rest described terms that are gone.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kirigemm.errors import unknown_name
from kirigemm.hardware.constants import DEFAULTS

TABLES = ("tiled", "constants")  # on sm_90 the second prevails, and no other card read it

_CLOCK_MHZ = 1980  # the H200's, with which the second table's own clock scaled
# Off sm_90 public timings set these two, whose rates are kept. Each has the factor that gives the same rate today.
_ABSOLUTE = {"dram_share": 1 + DEFAULTS["plain_dram_cost"], "pj_per_flop": 1.0}


class _Old(NamedTuple):
    default: float
    successors: str


_OLD = {
    "tiled": {
        "launch_us": _Old(1.2, "launch_us"),
        "dram_share": _Old(0.95, "dram_share"),
        "l2_share": _Old(3.58, "l2_share"),
        "cache_share": _Old(0.307, "cache_share"),
        "hot_rows": _Old(51.0, "hot_line_cycles"),
        "pj_per_flop": _Old(0.215, "pj_per_flop"),
        "tensor_share": _Old(1.0, "clock_share"),
        "operand_stall_share": _Old(0.499, "warp_issue_share thread_issue_share"),
        "load_latency_us": _Old(0.476, "load_latency_us"),
        "load_bytes_per_cycle": _Old(74.4, "load_bytes_per_cycle"),
        "request_cycles": _Old(2.5, "request_cycles"),
        "issue_cycles": _Old(6.62, "warp_instruction_cycles thread_instruction_cycles"),
        "barrier_cycles": _Old(136.0, "warp_step_cycles thread_step_cycles"),
        "held_share": _Old(0.774, "reissue_steps"),
        "spill_cycles": _Old(19.1, "spill_cycles"),
        "tile_cycles": _Old(366.0, "warp_tile_cycles thread_tile_cycles warpgroup_tile_cycles"),
        "store_bytes_per_cycle": _Old(23.5, "store_bytes_per_cycle"),
        "tile_busy_share": _Old(0.55, "tile_busy_share"),
    },
    "constants": {
        "clock_mhz": _Old(1791.0, "clock_share"),
        "sm_load_bytes_per_cycle": _Old(85.26, "load_bytes_per_cycle"),
        "step_cycles": _Old(253.4, "specialised_step_cycles sparse_step_cycles"),
        "load_latency_us": _Old(1.11, "load_latency_us specialised_turnaround_cycles sparse_turnaround_cycles"),
        "tile_gap_us": _Old(0.3316, "pipeline_gap_cycles"),
        "round_us": _Old(0.1982, "round_cycles"),
        "gpc_gb_per_s": _Old(2073.0, "l2_share"),
        "gpc_contention": _Old(0.3267, "gpc_contention"),
        "later_wave_share": _Old(0.5986, "later_wave_share"),
        "store_cost": _Old(2.534, "l2_store_cost"),
        "crowding": _Old(0.8345, "crowding"),
        "dram_speed": _Old(1.023, "dram_share"),
        "dense_pj_per_flop": _Old(0.1813, "pj_per_flop"),
        "l2_pj_per_byte": _Old(11.89, "l2_pj_per_byte"),
        "throttle_onset_us": _Old(80.26, "throttle_onset_us"),
        "launch_us": _Old(1.422, "dependent_launch_us"),
        "crowded_launch_us": _Old(0.1551, "crowded_launch_us"),
        "multicast_us": _Old(0.1469, "multicast_cycles"),
        "reduce_us": _Old(0.306, "gather_cycles"),
    },
}
_GONE = """
    short_line_cycles cut_line_cycles sparse_step_cycles metadata_cycles largest_tile_cost round_stall_us
    prompt_round_stall_us buffer_wait_us unaligned_ps_per_output direct_ps_per_output swapped_direct_ps_per_output
    cycles_per_promoted_register promotion_stall_share repeat_share_per_doubling neighbour_coalescing
    out_of_step_bytes_per_cycle split_sector_load_cost split_sector_store_cost crowded_dram_cost half_grid_dram_cost
    sparse_grid_dram_cost doubling_share doubling_dram_cost packed_cluster_dram_cost bunching_onset_us
    write_back_share sparse_pj_per_flop fp8_energy int8_energy tf32_energy shared_sm_cost store_ps_per_output
    unswapped_store_us reduce_us_per_cta reduce_ps_per_output reduce_cost_per_cta split_wave_us queue_share
    dispatch_us tail_packing part_line_cost repeat_share miss_share
""".split()  # noqa: SIM905


def migrated(fields: Mapping[str, Any], arch: str, clock_mhz: float) -> dict[str, Any]:
    """Gives checked `fields` with one table of constants in place of the two, and with its origin."""
    constants: dict[str, float] = {}
    origins = dict(fields.get("origins", {}))
    old_origins = {table: origins.pop(table, "its profile") for table in TABLES}
    for table in TABLES:
        for name, value in fields.get(table, {}).items():
            if name not in _OLD[table] and name not in _GONE:
                raise unknown_name(f"field of {table}", name, _OLD[table])
            if name in _OLD[table] and (table == "tiled" or arch == "sm_90"):
                old = _OLD[table][name]
                scale = value / old.default * (_CLOCK_MHZ / clock_mhz if name == "clock_mhz" else 1)
                if table == "tiled" and name in _ABSOLUTE and arch != "sm_90":
                    scale = value * _ABSOLUTE[name] / DEFAULTS[name]
                constants |= {successor: DEFAULTS[successor] * scale for successor in old.successors.split()}
                origins["constants"] = f"{old_origins[table]}; migrated from version 1"
    others = {name: value for name, value in fields.items() if name not in TABLES}
    return {**others, "origins": origins} | ({"constants": constants} if constants else {})
