// These are the records that the model takes and gives. Each is a list of doubles, which Python fills by name.
#pragma once

// clang-format off
// A card's datasheet, as in hardware/gpu.py, and its rates, which hardware/constants.toml explains.
#define KIRIGEMM_CARD(X) \
  X(clock_mhz) X(dram_gb_per_s) X(power_limit_w) X(chiplets) X(l2_bytes) X(l2_gb_per_s) X(llc_bytes) X(llc_gb_per_s) \
  X(matrix_units) X(smem_bytes_per_cycle) X(clock_share) X(dram_share) X(gpcs) X(load_latency_us) X(launch_us) \
  X(dependent_launch_us) X(load_bytes_per_cycle) X(cold_bytes_per_cycle) X(store_bytes_per_cycle) \
  X(padding_store_share) X(split_sector_store_cost) X(spill_cycles) X(smem_filling_warps) X(cover_share) \
  X(uncached_instruction_cycles) X(fill_steps) X(request_cycles) X(line_cycles) X(barrier_cycles) X(smem_write_share) \
  X(reissue_steps) X(late_load_cost) X(late_dram_share) X(tile_busy_share) X(l2_queue_share) X(tma_line_cycles) \
  X(tma_split_cycles) X(indexed_line_cycles) X(barrier_instructions) X(group_search_cycles) X(first_fill_share) \
  X(pipeline_dram_share) X(pipeline_gap_cycles) X(round_cycles) X(deferred_round_cycles) X(prompt_round_cycles) \
  X(buffer_wait_cycles) X(store_stall_share) X(turn_cycles) X(multicast_cycles) X(multicast_share) \
  X(multicast_bank_share) X(gather_cycles) X(gather_cta_cycles) X(gather_bytes_per_cycle) X(gather_cost_per_cta) \
  X(summing_us) X(slice_us) X(summed_bytes_per_cycle) X(l2_share) X(lone_closeness) X(multicast_closeness) \
  X(split_closeness) X(l2_store_cost) X(later_wave_share) X(gpc_contention) X(l2_bank_share) X(spare_byte_cost) \
  X(split_sector_cost) X(split_bank_cost) X(idle_bank_cost) X(split_store_bank_cost) X(split_store_dram_cost) \
  X(hot_line_cycles) X(first_line_cycles) X(hot_spare_cost) X(hot_spread_bytes) X(cache_share) X(x_kept_share) \
  X(out_kept_share) X(reread_share) X(straddle_share) X(page_bytes) X(row_dram_cost) X(crowding) X(shared_sm_crowding) \
  X(crowded_launch_us) X(shared_sm_cost) X(prefetch_us) X(crowded_prefetch_us) X(prefetch_share) X(uneven_dram_cost) \
  X(uneven_cluster_dram_cost) X(packed_cluster_dram_cost) X(doubling_dram_cost) X(half_grid_dram_cost) \
  X(lone_dram_cost) X(bunching_onset_us) X(pj_per_flop) X(l2_pj_per_byte) X(throttle_onset_us) X(droop_cost) \
  X(droop_onset_us) X(edge_line_cycles) X(plain_dram_cost)

// What each multiply loop costs beyond its counts, which hardware/constants.toml also explains.
#define KIRIGEMM_OVERHEADS(X) X(step_cycles) X(tile_cycles) X(instruction_cycles) X(issue_share) X(turnaround_cycles)

// One kernel's work, which kernels/counts.py explains.
#define KIRIGEMM_COUNTS(X) \
  X(loop) X(tile_m) X(tile_n) X(step_k) X(warps) X(places) X(ctas_per_sm) X(stages) X(held_stages) X(multiply_cycles) \
  X(operand_bytes) X(x_run_bytes) X(w_run_bytes) X(energy_share) X(instructions) X(uncached_instructions) \
  X(waited_share) X(load_requests) X(scattered_lines) X(conflict_bytes) X(late_loads) X(spilled_registers) \
  X(repeats_rows) X(deferred_rounds) X(prompt_rounds) X(buffer_waits) X(turns_output) X(exchanged_bytes) X(split_k) \
  X(reduction) X(cluster_ctas) X(cluster_m) X(cluster_n) X(is_persistent) X(is_dependent) X(group_m) X(rasters_m) \
  X(chiplet_order) X(least_m) X(least_n) X(least_k) X(least_units) X(most_units) X(outgrown_m) X(outgrown_n) \
  X(outgrown_units) X(needs_misalignment) X(gathers_rows) X(out_run_bytes)

// What all the kernels of a menu have in common, which model/pricing.py explains.
#define KIRIGEMM_OPERAND_TYPES(X) \
  X(x_bytes) X(w_bytes) X(out_bytes) X(x_bits) X(w_bits) X(x_is_k_major) X(w_is_k_major) X(w_is_blocked) \
  X(aligns_inputs) X(turns_x) X(turns_w) X(stored_x_bytes) X(stored_w_bytes) X(peak_flops_per_us)

// The terms of a price, in microseconds. Those that run in turn add up to the latency.
#define KIRIGEMM_IN_TURN(X) X(prologue_us) X(loop_us) X(epilogue_us) X(reduction_us)
#define KIRIGEMM_SIDE_BY_SIDE(X) \
  X(multiply_us) X(smem_us) X(load_us) X(instruction_us) X(wait_us) X(between_tiles_us) X(l2_us) X(llc_us) X(dram_us) \
  X(power_us)
// clang-format on

#define KIRIGEMM_MEMBER(name) double name;

namespace kirigemm::pricing {

constexpr int LOOPS = 8, UNPACKING_LOOP = 6;  // as in kernels/counts.py

struct Overheads {
  KIRIGEMM_OVERHEADS(KIRIGEMM_MEMBER)
};

struct Card {
  KIRIGEMM_CARD(KIRIGEMM_MEMBER)
  Overheads loops[LOOPS];
};

struct Counts {
  KIRIGEMM_COUNTS(KIRIGEMM_MEMBER)
};

struct OperandTypes {
  KIRIGEMM_OPERAND_TYPES(KIRIGEMM_MEMBER)
};

// The values of `Counts::reduction`, as in kernels/counts.py.
namespace reduction {
constexpr double CLUSTER = 0, KERNEL = 1, ATOMIC = 2, LAST = 3, LAST_WAVE = 4;
}

// With `groups`, the m rows are spread over so many weights, which need not be a whole number. Otherwise it is 0.
struct Shape {
  double m, n, k, batch, groups;
};

struct Terms {
  KIRIGEMM_IN_TURN(KIRIGEMM_MEMBER)
  KIRIGEMM_SIDE_BY_SIDE(KIRIGEMM_MEMBER)
  double l2_hit, llc_hit;

  double latency_us() const { return prologue_us + loop_us + epilogue_us + reduction_us; }
};

}  // namespace kirigemm::pricing
