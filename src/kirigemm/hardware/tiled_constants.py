"""The fitted constants of the model of tiled kernels: the `[tiled]` table of a profile."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TiledConstants:
    # The card
    launch_us: float = 2.0
    clock_share: float = 0.87
    tensor_share: float = 0.95
    dram_share: float = 0.92
    l2_share: float = 0.8
    cache_share: float = 0.5
    load_latency_us: float = 0.6

    # One SM
    load_bytes_per_cycle: float = 60.0
    store_bytes_per_cycle: float = 24.0
    request_cycles: float = 4.0
    step_cycles: float = 80.0
    tile_cycles: float = 1000.0
    spill_cycles: float = 2.0
    serial_smem_share: float = 0.3
    split_line_cost: float = 0.3
