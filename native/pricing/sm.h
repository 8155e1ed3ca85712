// This file prices one step along k, and the ends of one tile, on an SM. Its times are in cycles.
#pragma once

#include "pricing/memory.h"

namespace kirigemm::pricing {

struct Step {
  double multiply, smem, load, issue;  // for which it keeps each part of the SM busy
  double busy;                         // for which it keeps the SM from other CTAs
  double fetch;                        // from asking for its loads to having them
  double late;                         // for which it waits for loads that were not issued ahead
  double own;                          // that its own warps take, one thing after another
  double round_trip;                   // from asking for its loads to asking for the next into the same stage

  Step(const Counts& c, const Rates& card, const Overheads& loop, const Loads& loads) {
    const bool uses_tma = !c.load_requests;
    const double loaded_bytes = loads.x.size_bytes + loads.w.size_bytes;
    // CTAs that share a load take turns to ask for it.
    const double spare_lines = (loads.x.spare_bytes / c.cluster_n + loads.w.spare_bytes / c.cluster_m) / LINE_BYTES;
    const double split_lines = (loads.x.split_bytes + loads.w.split_bytes) / LINE_BYTES;

    issue = (c.instructions + uses_tma * card.barrier_instructions) * c.warps / card.matrix_units;
    // The longer a multiply, the more unpacking passes behind it. Additions to its sums never do.
    const double delay = loop.issue_share * issue;
    const double cover = c.loop == UNPACKING_LOOP ? card.cover_share * c.multiply_cycles : 0;
    multiply = c.multiply_cycles + (delay ? delay / (1 + square(cover / delay)) : 0);
    smem = (c.operand_bytes + c.conflict_bytes) * card.smem_byte_cycles +
           c.spilled_registers * c.warps * card.spill_cycles;
    load = loaded_bytes * card.load_byte_cycles + c.load_requests * card.request_cycles;
    if (uses_tma) {
      smem += spare_lines * card.tma_line_cycles;
      smem += c.gathers_rows * loads.x.size_bytes / LINE_BYTES * card.indexed_line_cycles;
      load += split_lines * card.tma_split_cycles;
    } else {  // shared memory is L1 too, so it serves the warps' own loads, the lines that those look up, and barriers
      smem += card.smem_write_share * loaded_bytes * card.smem_byte_cycles + c.load_requests + loads.kept_lines +
              (c.scattered_lines + spare_lines) * card.line_cycles + c.warps * card.barrier_cycles;
    }
    busy = norm8(multiply, smem, load, issue);

    fetch = card.latency_cycles + loads.w.size_bytes * card.cold_byte_cycles;
    late = c.late_loads * card.late_load_cost * fetch;
    own = loop.step_cycles + c.instructions * loop.instruction_cycles + late;
    if (c.waited_share) {  // too few warps leave matrix units idle, and shared memory too
      const double multiplying = multiply * max(card.matrix_units / c.warps, 1);
      const double reading = smem * max(card.smem_filling_warps / c.warps, 1);
      own += c.waited_share * sqrt(square(multiplying) + square(reading));
    }
    own = max(own, c.uncached_instructions * card.uncached_instruction_cycles);
    round_trip = fetch + loop.turnaround_cycles;
    if (!uses_tma) round_trip += card.reissue_steps * max(own, busy);  // the same warps issue the loads
  }
};

struct Ends {
  double start;              // before a CTA's first multiply
  double fill;               // of that, what grows with the first step
  double store, gather = 0;  // after its last
  double own_gap, busy_gap;  // between two tiles, to a CTA and to its SM

  Ends(const Counts& c, const Rates& card, const Overheads& loop, const Product& p, const Grid& g, const Step& step) {
    const bool splits = g.split_k > 1, in_cluster = splits && g.reduction == reduction::CLUSTER;
    const double rows = min(c.tile_m, p.m), inside = rows * min(c.tile_n, p.n);
    const double passed = (c.is_dependent ? rows : c.tile_m) * c.tile_n;  // the Hopper kernel stops at the last row
    const double outputs = inside + card.padding_store_share * (passed - inside);
    const double sum_bytes = max(SUM_BYTES, p.operands.out_bytes);
    const double output_bytes = in_cluster ? p.operands.out_bytes / g.split_k
                                : splits   ? sum_bytes
                                           : p.operands.out_bytes;
    const double sectors = p.out_alignment_bytes < SECTOR_BYTES ? 1 + card.split_sector_store_cost : 1;

    fill = step.busy * card.fill_steps * min(g.depth, 1);
    start = loop.tile_cycles + (c.late_loads ? 0 : step.fetch) + fill;
    if (c.cluster_m * c.cluster_n > 1) start += card.multicast_cycles;
    store = outputs * output_bytes * sectors * card.store_byte_cycles + c.exchanged_bytes * card.smem_byte_cycles;
    if (c.turns_output && !splits) store += card.turn_cycles;

    if (in_cluster) {
      gather = card.gather_cycles + g.split_k * card.gather_cta_cycles +
               outputs * sum_bytes * (1 + card.gather_cost_per_cta * g.split_k) * card.gather_byte_cycles;
      own_gap = busy_gap = start + store + gather;
    } else if (!c.is_persistent) {
      own_gap = start + store;
      busy_gap = card.tile_busy_share * (loop.tile_cycles + store);
    } else {  // the next tile's loads are under way, and a tile that leaves in rounds holds up the multiplies less
      const double rounds = splits && g.split_share == 1 ? 0 : c.deferred_rounds + c.prompt_rounds;
      const double stall = max(c.deferred_rounds - g.steps, 0) * card.deferred_round_cycles +
                           c.prompt_rounds * card.prompt_round_cycles + c.buffer_waits * card.buffer_wait_cycles +
                           card.store_stall_share * store;
      const double search = p.is_grouped * card.group_search_cycles;
      own_gap = (rounds ? rounds * card.round_cycles : store) + search;
      busy_gap = ((rounds ? stall : store) + search + card.pipeline_gap_cycles / max(c.stages - 2, 1)) / c.ctas_per_sm;
    }
  }
};

}  // namespace kirigemm::pricing
