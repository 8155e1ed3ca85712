// `price` is the one function that turns a kernel's counts and a card's rates into time.
//
//     latency = prologue + main loop + epilogue + reduction
//     main loop = norm4(busiest SM, L2, last-level cache, DRAM, power limit) + what nothing hides
#pragma once

#include "pricing/sm.h"

namespace kirigemm::pricing {

// Counts the tiles that the busiest SM works through.
inline double tiles_on_sm(const Counts& c, const Grid& g, const Placement& at) {
  return c.is_dependent ? g.waves * (at.is_crowded ? c.ctas_per_sm : 1) : ceil(g.units / c.places);
}

inline double launch_us(const Counts& c, const Rates& card, const Placement& at) {
  return c.is_dependent ? card.dependent_launch_us + at.is_crowded * card.crowded_launch_us : card.launch_us;
}

// Gives the time for a byte of a split's sums. Slices that fill the card are added up by as many SMs as made them.
inline double summed_byte_us(const Counts& c, const Rates& card) {
  if (c.reduction != reduction::LAST_WAVE) return 1e-3 / card.l2_gb_per_s;
  return card.cycle_us / (card.summed_bytes_per_cycle * c.places * c.cluster_ctas);
}

// Prices adding up the slices of a split that pass through L2.
inline double workspace_us(const Counts& c, const Rates& card, const Product& p, const Grid& g) {
  const double sum_bytes = max(SUM_BYTES, p.operands.out_bytes) * g.split_k;  // for each output
  if (g.reduction == reduction::LAST)
    return 2 * card.load_latency_us + c.tile_m * c.tile_n * sum_bytes * card.load_byte_cycles * card.cycle_us;
  // A second kernel reads the slices. Or a first one clears the output, for atomic additions that read what they write.
  const double moved_bytes = g.split_share * (p.out_bytes + p.matrices * p.m * p.n * sum_bytes);
  return (c.is_dependent ? card.summing_us + card.slice_us * g.split_k : card.launch_us) +
         (g.reduction != reduction::ATOMIC) * card.load_latency_us + moved_bytes * summed_byte_us(c, card);
}

// Fills in the terms of the caches and of DRAM.
inline void price_memory(const Counts& c, const Rates& card, const Product& p, const Grid& g, const Placement& at,
                         const Loads& loads, const Banks& banks, Terms& t) {
  const Fetched past_l2 = fetched(c, card, p, g, card.l2_bytes, card.chiplets);
  Fetched from_dram = past_l2;
  t.llc_us = 0;
  if (card.llc_bytes) {
    const Fetched past_llc = fetched(c, card, p, g, card.llc_bytes, 1);
    from_dram = {min(past_llc.x_bytes, past_l2.x_bytes), min(past_llc.w_bytes, past_l2.w_bytes)};
    t.llc_us = (past_l2.x_bytes + past_l2.w_bytes + p.out_bytes) * 1e-3 / card.llc_gb_per_s;
  }
  t.l2_us = norm4(link_us(c, card, p, g, at, loads), banks.all_us, banks.hot_us);
  t.dram_us = dram_us(c, card, p, g, at, from_dram);
  t.l2_hit = max(1 - (past_l2.x_bytes + past_l2.w_bytes) / asked_bytes(p, g), 0);
  t.llc_hit = 1 - (from_dram.x_bytes + from_dram.w_bytes) / (past_l2.x_bytes + past_l2.w_bytes);
}

// Fills in the terms of the busiest SM, after those of memory, and gives its time. Its CTAs work in turn, but they wait
// side by side: for their own instructions, and for their pipeline's loads.
inline double price_sm(const Counts& c, const Rates& card, const Product& p, const Grid& g, const Placement& at,
                       const Step& step, const Ends& ends, Terms& t) {
  const double tiles = tiles_on_sm(c, g, at);
  const double busy_steps_us = tiles * (c.is_dependent ? g.steps : g.depth) * card.cycle_us;
  t.multiply_us = busy_steps_us * step.multiply;
  t.smem_us = busy_steps_us * step.smem;
  t.load_us = busy_steps_us * step.load;
  t.between_tiles_us = max(tiles - (c.is_dependent ? c.ctas_per_sm : 1), 0) * ends.busy_gap * card.cycle_us;
  const double sharing_us = at.is_crowded && c.ctas_per_sm > 1 ? at.fill * (t.smem_us + t.load_us) : 0;
  const double busy_us = busy_steps_us * step.busy + card.shared_sm_cost * sharing_us + t.between_tiles_us;

  const double steps = g.waves * g.steps, gaps_us = (g.waves - 1) * ends.own_gap * card.cycle_us;
  const double late_us = steps * step.late * card.cycle_us + min(c.late_loads, 1) * card.late_dram_share * t.dram_us;
  const double own_us = steps * (step.own - step.late) * card.cycle_us + late_us;
  // The first fill of the stages waits for none to come free.
  const double ahead = stages(c, card, p, g) - c.held_stages;
  const double trips = ahead > 0 ? max(steps - card.first_fill_share * c.stages, 0) / ahead : 0;
  const double pipeline_us = trips * step.round_trip * card.cycle_us + card.pipeline_dram_share * t.dram_us;
  t.wait_us = max(pipeline_us, late_us);
  t.instruction_us = max(busy_steps_us * step.issue,
                         own_us + gaps_us - late_us - c.waited_share * steps * step.multiply * card.cycle_us);
  if (c.is_persistent) return norm8(busy_us, own_us + gaps_us, pipeline_us);

  // Any other CTA starts and ends with nothing in flight, which only other CTAs on its SM can hide.
  const double alone_us = norm8(g.waves * g.depth * step.busy * card.cycle_us, own_us, pipeline_us) + gaps_us;
  return tiles > g.waves ? norm4(alone_us, busy_us) : alone_us;
}

// Prices the rows past the edge. Where slices follow whole waves, an edge tile cannot move back inside the matrix,
// and TMA fills those with zeros slowly.
inline double edge_us(const Counts& c, const Rates& card, const Product& p, const Grid& g) {
  if (!c.is_dependent) return 0;
  const auto past_edge = [](double size, double covered, double tile) {
    return (size > tile) * min(covered - size, tile);
  };
  const double row_bytes = g.split_share == 1 ? 0
                                              : past_edge(p.m, g.units_m * g.unit_m, c.tile_m) * p.operands.x_bytes +
                                                    past_edge(p.n, g.units_n * g.unit_n, c.tile_n) * p.operands.w_bytes;
  const double lines = g.waves * g.steps * c.step_k * row_bytes / LINE_BYTES;
  return lines * card.edge_line_cycles * card.cycle_us;
}

// Gives the time in which the power limit supplies the energy of the multiplies and loads.
inline double power_us(const Counts& c, const Rates& card, const Product& p, const Grid& g) {
  const double flops = 2 * g.units * c.cluster_ctas * g.depth * min(c.tile_m, p.m) * min(c.tile_n, p.n) * c.step_k;
  return (flops * c.energy_share * card.pj_per_flop + asked_bytes(p, g) * card.l2_pj_per_byte) * card.pj_us *
         p.throttling;
}

inline Terms price(const Counts& c, const Rates& card, const Product& p, const Grid& g) {
  const Overheads& loop = card.loops[static_cast<int>(c.loop)];
  const Placement at(c, g);
  const Loads loads(c, p);
  const Banks banks(c, card, p, g, loads);
  const Step step(c, card, loop, loads);
  const Ends ends(c, card, loop, p, g, step);

  Terms t;
  price_memory(c, card, p, g, at, loads, banks, t);
  const double sm_us = price_sm(c, card, p, g, at, step, ends, t) * (1 + c.is_dependent * p.droop);
  t.power_us = power_us(c, card, p, g);

  t.loop_us = norm4(sm_us, t.l2_us, t.llc_us, t.dram_us, t.power_us) + edge_us(c, card, p, g);
  if (c.load_requests) t.loop_us += card.l2_queue_share * banks.all_us;  // warps stall while their requests queue
  t.prologue_us = launch_us(c, card, at) + banks.first_us + ends.start * card.cycle_us;
  t.epilogue_us = ends.store * card.cycle_us;
  t.reduction_us =
      g.split_k > 1 && g.reduction != reduction::CLUSTER ? workspace_us(c, card, p, g) : ends.gather * card.cycle_us;
  return t;
}

}  // namespace kirigemm::pricing
