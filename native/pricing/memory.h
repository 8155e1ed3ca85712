// This file counts and prices the traffic from DRAM through the caches to the SMs.
#pragma once

#include <numeric>

#include "pricing/grid.h"

namespace kirigemm::pricing {

// Describes what one CTA loads of one operand in a step.
struct Load {
  double size_bytes;
  double spare_bytes = 0;  // the rest of the cache lines that it touches
  double split_bytes = 0;  // those in the first line of a row that does not start on a sector

  Load(double size_bytes, double run_bytes, double least_runs, double alignment_bytes) : size_bytes(size_bytes) {
    if (run_bytes >= LINE_BYTES && alignment_bytes >= LINE_BYTES) return;
    const double runs = max(size_bytes / run_bytes, least_runs), head_bytes = min(run_bytes, LINE_BYTES);
    spare_bytes = runs * (LINE_BYTES - min(head_bytes, alignment_bytes));
    if (alignment_bytes < SECTOR_BYTES) split_bytes = runs * head_bytes;
  }
};

struct Loads {
  Load x, w;
  double kept_lines = 0;  // beyond those that the bytes fill, which L1 serves

  Loads(const Counts& c, const Product& p)
      : x(of(c, c.tile_m, p.m, p.operands.x_bytes, c.x_run_bytes, p.operands.x_is_k_major, p.x_alignment_bytes)),
        w(of(c, c.tile_n, p.n, p.operands.w_bytes, c.w_run_bytes, p.operands.w_is_k_major, p.w_alignment_bytes)) {
    if (!c.late_loads) return;
    // Loads that are waited for pass through L1, which keeps the rest of each line for the next step.
    kept_lines = (x.spare_bytes + w.spare_bytes) / LINE_BYTES;
    x.spare_bytes = x.split_bytes = w.spare_bytes = w.split_bytes = 0;
  }

  static Load of(const Counts& c, double tile_rows, double all_rows, double element_bytes, double run_bytes,
                 bool is_k_major, double alignment_bytes) {
    const double across_bytes = (c.repeats_rows ? tile_rows : min(tile_rows, all_rows)) * element_bytes;
    // A warp asks for a line's worth at a time, so each such piece of a misaligned run straddles two lines.
    if (c.load_requests) return {across_bytes * c.step_k, min(run_bytes, LINE_BYTES), 0, alignment_bytes};
    // TMA takes each line of a box in turn, however little of it an operand that lies across k fills.
    const double lines = is_k_major ? 0 : ceil(across_bytes / run_bytes) * c.step_k;
    return {across_bytes * c.step_k, run_bytes, lines, alignment_bytes};
  }
};

// Says where a grid's CTAs land. A dependent kernel starts while the one before it still runs. If both grids fit on
// the card, its CTAs spread evenly. If not, it takes the idle SMs first and then whichever come free, so some GPCs end
// up full and others nearly empty.
struct Placement {
  double fill = 0;          // the share of the card's places that a dependent grid takes
  bool is_crowded = false;  // two such grids do not fit
  double unevenness = 0;    // the idle places for each full one, with which the fullest GPC's share grows
  double doubling = 0;      // how likely a CTA that could have an SM to itself is to share one

  Placement(const Counts& c, const Grid& g) {
    if (!c.is_dependent) return;
    fill = g.running / g.resident;
    is_crowded = fill > 0.5;
    if (is_crowded) {
      unevenness = 1 / fill - 1;
    } else if (c.ctas_per_sm > 1) {
      doubling = fill;
    }
  }
};

// Picks the constants that say how a kind of cluster lands, and how it shares its loads with its neighbours.
struct Landing {
  double crowding, closeness, x_share, w_share;
  double uneven_dram_cost, doubling_dram_cost, packed_dram_cost, uncrowded_dram_cost;

  Landing(const Counts& c, const Rates& card) {
    const bool is_lone = c.cluster_ctas == 1, is_large = c.cluster_ctas > 2, shares_sm = c.ctas_per_sm > 1;
    crowding = shares_sm && !is_large ? card.shared_sm_crowding : card.crowding;
    closeness = is_lone                         ? card.lone_closeness
                : c.cluster_m * c.cluster_n > 1 ? card.multicast_closeness
                                                : card.split_closeness;
    x_share = c.cluster_n > 1 ? card.multicast_share / c.cluster_n : 1;
    w_share = c.cluster_m > 1 ? card.multicast_share / c.cluster_m : 1;
    uneven_dram_cost = is_large ? card.uneven_cluster_dram_cost : card.uneven_dram_cost;
    doubling_dram_cost = is_lone ? card.doubling_dram_cost : 0;
    packed_dram_cost = is_large && shares_sm ? card.packed_cluster_dram_cost : 0;
    uncrowded_dram_cost = card.half_grid_dram_cost + (is_lone && !shares_sm ? card.lone_dram_cost : 0);
  }
};

// Prices the loads and stores on the link between L2 and the fullest GPC.
inline double link_us(const Counts& c, const Rates& card, const Product& p, const Grid& g, const Placement& at,
                      const Loads& loads) {
  const Landing landing(c, card);
  const double as_if_running = max(g.running * (1 + landing.crowding * at.unevenness), card.gpcs);

  // Units in one GPC that read the same rows at the same time mostly fetch them once.
  const double neighbours = (as_if_running / card.gpcs - 1) * landing.closeness;
  const double sharers = p.matrices > 1 ? min(neighbours, g.units_m * g.units_n - 1) : neighbours;
  const double step_bytes = landing.x_share * loads.x.size_bytes * g.units_m / (g.units_m + sharers) +
                            landing.w_share * loads.w.size_bytes * g.units_n / (g.units_n + sharers);

  const double waves = 1 + (g.units / g.running - 1) * (c.is_dependent ? card.later_wave_share : 1);
  const double steps = as_if_running * c.cluster_ctas * waves * g.depth;
  return (steps * step_bytes * (1 + card.gpc_contention * at.fill) + card.l2_store_cost * p.out_bytes) *
         card.l2_byte_us;
}

// Counts what L2's banks do for one of the CTAs that share a load, in bytes of whole lines.
inline double banked_bytes(const Rates& card, const Load& load, double sharers) {
  if (sharers > 1) return card.multicast_bank_share * (load.size_bytes + load.spare_bytes) / sharers;
  return load.size_bytes + card.spare_byte_cost * load.spare_bytes + card.split_sector_cost * load.split_bytes;
}

// Counts the same for the queue at one line.
inline double queued_bytes(const Counts& c, const Rates& card, const Load& load, double sharers) {
  const double spare_cost = c.load_requests ? 1 : card.hot_spare_cost;
  return c.late_loads ? 0 : (load.size_bytes + spare_cost * load.spare_bytes) / sharers;
}

// Counts the sectors at the ends of the output's runs that are written in part, as whole lines. Only the last tile
// leaves in whole rows.
inline double split_store_bytes(const Counts& c, const Product& p, const Grid& g) {
  if (!c.is_dependent || p.out_alignment_bytes >= SECTOR_BYTES) return 0;
  return p.out_bytes * LINE_BYTES / (g.waves > 1 ? c.out_run_bytes : c.tile_n * p.operands.out_bytes);
}

// Gives the share by which the banks' work grows where neighbours seldom ask for the same line.
inline double apart_cost(const Counts& c, const Rates& card) {
  const bool splits = c.split_k > 1 || c.reduction == reduction::LAST_WAVE;
  return c.is_dependent && splits && c.cluster_m * c.cluster_n == 1 ? card.split_bank_cost : 0;
}

// Prices the requests that L2's banks serve for the whole card.
struct Banks {
  double all_us;    // if they spread evenly
  double hot_us;    // for the queue at each line in flight, which is long when many CTAs read the same few lines
  double first_us;  // for that at the weights' first lines, before the CTAs have drifted apart

  // TMA asks for each row of a step, even if k ends within it.
  Banks(const Counts& c, const Rates& card, const Product& p, const Grid& g, const Loads& loads) {
    const double steps = g.units * c.cluster_ctas * (c.is_dependent ? g.steps : g.depth);
    const double in_flight = min(c.stages / g.steps, 1);
    const double step_bytes = banked_bytes(card, loads.x, c.cluster_n) + banked_bytes(card, loads.w, c.cluster_m);
    const double idle = c.is_dependent && c.ctas_per_sm == 1 ? g.resident / g.running - 1 : 0;
    const double loaded_bytes = steps * step_bytes * (1 + apart_cost(c, card)) * (1 + card.idle_bank_cost * idle);
    all_us = (loaded_bytes + card.split_store_bank_cost * split_store_bytes(c, p, g)) * card.bank_byte_us;

    const auto queue = [&](const Load& load, double sharers, double all_bytes) {
      return steps * queued_bytes(c, card, load, sharers) / (all_bytes * in_flight + card.hot_spread_bytes);
    };
    const double x_queue = queue(loads.x, c.cluster_n, p.x_bytes), w_queue = queue(loads.w, c.cluster_m, p.w_bytes);
    hot_us = (x_queue + w_queue) * card.hot_line_cycles * card.cycle_us;
    first_us = w_queue * in_flight * card.first_line_cycles * card.cycle_us;
  }
};

// Counts what the units ask L2 for, before any of it coalesces.
inline double asked_bytes(const Product& p, const Grid& g) { return p.x_bytes * g.units_n + p.w_bytes * g.units_m; }

struct Patch {
  double rows, columns;

  // Finds the rows and columns that so many consecutive tiles cover, when they run down raster groups `height` rows
  // high.
  Patch(double tiles, double height, double all_rows, double all_columns)
      : rows(min(max(min(height, tiles), tiles / all_columns), all_rows)),
        columns(min(tiles / min(height, tiles), all_columns)) {}
};

// Counts how often an operand is fetched. It is kept while it takes up to 1 of the room, and lost once it takes 2.
inline double passes(double readers, double together, double room_taken) {
  return 1 + (readers / together - 1) * (clamp(room_taken, 1, 2) - 1);
}

struct Fetched {
  double x_bytes, w_bytes;
};

// Counts what one level of cache reads from the next. Tiles that run together share their loads. Later ones find a
// raster group's x, or all of w, as far as it fits.
inline Fetched fetched(const Counts& c, const Rates& card, const Product& p, const Grid& g, double cache_bytes,
                       double caches) {
  const double room_bytes = card.cache_share * cache_bytes / caches;
  if (caches == 1 && (g.waves == 1 || p.x_bytes + p.w_bytes < room_bytes * p.matrices)) return {p.x_bytes, p.w_bytes};
  constexpr double USUAL_PATCH = 64;  // the card's own count of tiles would make a larger card slower on some shapes
  const double group_m = c.group_m ? c.group_m : ceil(sqrt(USUAL_PATCH * g.unit_n / g.unit_m));
  double height = min(group_m, g.units_m), own_m = g.units_m, own_n = g.units_n;
  if (caches > 1) {  // CTAs are dealt to the chiplets in turn, and each sees a part of the grid
    const double row_stride =
        c.chiplet_order ? 1 : std::gcd(static_cast<int64_t>(group_m), static_cast<int64_t>(caches));
    const double column_stride = c.chiplet_order ? 1 : caches / row_stride;
    height = max(height / row_stride, 1);
    const Patch own(max(g.units / caches, 1), height, max(own_m / row_stride, 1), max(own_n / column_stride, 1));
    own_m = own.rows, own_n = own.columns;
  }
  const Patch together(max(g.resident / caches, 1), height, own_m, own_n);
  const double x_passes = passes(own_n, together.columns, height * g.unit_m * p.k * p.operands.x_bytes / room_bytes);
  const double w_passes = passes(own_m, together.rows, own_n * g.unit_n * p.k * p.operands.w_bytes / room_bytes);
  return {p.x_bytes * x_passes * g.units_n / own_n, p.w_bytes * w_passes * g.units_m / own_m};
}

// Gives the share by which a cold operand's traffic grows. Some lines are fetched again, for another of the units that
// read them or for the next run that straddles them. An operand that lies across k opens a page for each short run,
// unless one unit takes its whole rows.
inline double dram_waste(const Rates& card, double readers, double runs, bool is_k_major, double run_bytes,
                         double alignment_bytes) {
  const double straddled_bytes = card.straddle_share * (LINE_BYTES - alignment_bytes);
  const double across = (runs > 1) * (card.page_bytes + straddled_bytes) / run_bytes;
  return card.reread_share * (1 - 1 / readers) + (is_k_major ? straddled_bytes / LINE_BYTES : across);
}

// Prices DRAM. The weights are cold.
inline double dram_us(const Counts& c, const Rates& card, const Product& p, const Grid& g, const Placement& at,
                      const Fetched& read) {
  const OperandTypes& o = p.operands;
  const double x_waste =
      dram_waste(card, g.units_n, g.units_m, o.x_is_k_major, g.unit_m * o.x_bytes, p.x_alignment_bytes);
  const double w_waste =
      dram_waste(card, g.units_m, g.units_n, o.w_is_k_major, g.unit_n * o.w_bytes, p.w_alignment_bytes) +
      o.w_is_k_major * card.row_dram_cost * c.tile_n;
  // A sector that is written in part must first be read, unless the cache still has it.
  const double filled_bytes = split_store_bytes(c, p, g) * max(1 - card.x_kept_share * card.l2_bytes / p.out_bytes, 0);
  const double moved_bytes = (read.x_bytes - p.kept_x_bytes) * (1 + x_waste) + read.w_bytes * (1 + w_waste) +
                             p.out_bytes - p.kept_out_bytes + card.split_store_dram_cost * filled_bytes;
  const double stream_us = moved_bytes * card.dram_byte_us;
  if (!c.is_dependent) return stream_us * (1 + card.plain_dram_cost);

  // Unevenly filled GPCs draw on DRAM unevenly. A long stream ends raggedly enough for any next grid to bunch.
  const Landing landing(c, card);
  const double cost = landing.uneven_dram_cost * at.unevenness + landing.doubling_dram_cost * at.doubling +
                      landing.packed_dram_cost + (at.is_crowded ? 0 : landing.uncrowded_dram_cost * p.bunching);
  // A kernel that reads each weight about once fetches its first ones while the last kernel ends.
  const bool prefetches = p.m < p.n && p.m <= 2 * c.tile_m;
  const double early_us =
      min(at.is_crowded ? card.crowded_prefetch_us : card.prefetch_us, stream_us * min(card.prefetch_share, 1));
  return stream_us * (1 + cost) - (prefetches ? early_us : 0);
}

}  // namespace kirigemm::pricing
