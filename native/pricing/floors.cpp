#include "pricing/floors.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <numeric>
#include <tuple>

#include "pricing/price.h"

namespace kirigemm::pricing {
namespace {

constexpr float NEVER = std::numeric_limits<float>::infinity();
constexpr float EXACT = 0x1p22f;   // below this, single precision gets a grid's counts right
constexpr float DOWN = 1 - 1e-5f;  // more than it can lose of a time

float lesser(float a, float b) { return b < a ? b : a; }
float greater(float a, float b) { return a < b ? b : a; }
float fourth(float x) { return x * x * (x * x); }

// Rounds up in a way that vectorises.
float whole(float x) {
  const float nearest = (x + 0x1p23f) - 0x1p23f;
  return nearest < x ? nearest + 1 : nearest;
}

float whole_below(float x) {
  const float nearest = (x + 0x1p23f) - 0x1p23f;
  return nearest > x ? nearest - 1 : nearest;
}

}  // namespace

Floors::Floors(const Rates& card, const OperandTypes& operands, const std::vector<Counts>& kernels) {
  // Kernels that suit the same shapes go together, so that a shape can pass over them all at once.
  std::vector<int> order(kernels.size());
  std::iota(order.begin(), order.end(), 0);
  const auto key = [&](int kernel) {
    const Counts& c = kernels[kernel];
    const int rows = (c.least_m > 1) + (c.least_m > 16) + (c.least_m > 48) + (c.least_m > 128);
    const double unit = c.tile_m * c.cluster_m * c.tile_n * c.cluster_n;
    return std::tuple(c.needs_misalignment, c.reduction, c.most_units < NEVER, c.outgrown_units < NEVER, rows,
                      c.most_units < NEVER ? c.most_units * unit : c.least_m, c.least_units * unit);
  };
  std::stable_sort(order.begin(), order.end(), [&](int one, int other) { return key(one) < key(other); });
  for (size_t place = 0; place < order.size(); ++place) {
    if (place % SIZE == 0) {
      reaches_.emplace_back();
      std::fill_n(blocks_.emplace_back().least_m, SIZE, NEVER);
    }
    reaches_.back().add(kernels[order[place]]);
    blocks_.back().set(place % SIZE, order[place], kernels[order[place]], card, operands);
  }
}

void Floors::Reach::add(const Counts& c) {
  const double unit_m = c.tile_m * c.cluster_m, unit_n = c.tile_n * c.cluster_n;
  const bool has_whole_units = c.reduction == reduction::CLUSTER && c.split_k;
  lowest_m = min(lowest_m, c.least_m), lowest_n = min(lowest_n, c.least_n), lowest_k = min(lowest_k, c.least_k);
  highest_outputs = max(highest_outputs, c.most_units * unit_m * unit_n);
  outgrown_m = max(outgrown_m, c.outgrown_m), outgrown_n = max(outgrown_n, c.outgrown_n);
  outgrown_outputs = max(outgrown_outputs, c.outgrown_units * unit_m * unit_n);
  lowest_outputs = min(lowest_outputs, has_whole_units * c.least_units * unit_m * unit_n);
  widest_m = max(widest_m, unit_m), widest_n = max(widest_n, unit_n);
  takes_aligned |= !c.needs_misalignment;
}

// It has no branches, since they would be guessed wrong.
inline bool Floors::Reach::holds(const Product& p) const {
  const double outputs = !p.is_grouped * p.matrices * p.m * p.n;
  const bool is_small = (p.most_m < lowest_m) | (p.n < lowest_n) | (p.k < lowest_k) |
                        (!p.is_grouped & (p.matrices * (p.m + widest_m) * (p.n + widest_n) < lowest_outputs));
  const bool is_large =
      (outputs > highest_outputs) | ((p.m > outgrown_m) & (p.n > outgrown_n) & (outputs > outgrown_outputs));
  return !is_small & !is_large & (takes_aligned | !p.is_aligned());
}

void Floors::Block::set(int i, int kernel, const Counts& c, const Rates& card, const OperandTypes& operands) {
  const double split_k = max(c.split_k, 1);
  kernels[i] = kernel;
  least_m[i] = c.least_m, least_n[i] = c.least_n, least_k[i] = c.least_k;
  least_units[i] = ceil(c.least_units), most_units[i] = c.most_units;
  tile_m[i] = c.tile_m, unit_m[i] = c.tile_m * c.cluster_m;
  tile_n[i] = c.tile_n, unit_n[i] = c.tile_n * c.cluster_n;
  unit_k[i] = c.step_k * split_k, slices[i] = c.reduction == reduction::CLUSTER ? 1 : split_k;
  splitting_units[i] = c.split_k ? 0 : c.places / 2, slices_last_wave[i] = c.reduction == reduction::LAST_WAVE;
  summing_us[i] = card.load_latency_us + (c.is_dependent ? card.summing_us : card.launch_us);
  sum_byte_us[i] = summed_byte_us(c, card);
  places[i] = c.places, ctas_per_sm[i] = c.ctas_per_sm;
  is_persistent[i] = c.is_persistent, is_dependent[i] = c.is_dependent;

  const Overheads& loop = card.loops[static_cast<int>(c.loop)];
  Counts least = c;
  if (c.reduction == reduction::LAST_WAVE) least.turns_output = false;  // a slice is not turned
  for (int alignment = 0; alignment < ALIGNMENTS; ++alignment)
    for (const bool is_full : {true, false}) {
      Product product(card, operands, {is_full ? c.tile_m : c.least_m, c.tile_n, 1, 1, 0});
      product.x_alignment_bytes = product.w_alignment_bytes = LINE_BYTES / (1 << alignment);
      product.out_alignment_bytes = LINE_BYTES;
      const Loads loads(c, product);
      const Step step(c, card, loop, loads);
      Grid grid(c, product);
      grid.steps = NEVER;  // a short k adds to the gaps
      const Ends ends(least, card, loop, product, grid, step);
      Times& times = is_full ? by_alignment[alignment].full : by_alignment[alignment].partial;
      times.busy[i] = step.busy * card.cycle_us;
      times.shared[i] = (c.ctas_per_sm > 1) * card.shared_sm_cost * (step.smem + step.load) * card.cycle_us;
      times.own[i] = step.own * card.cycle_us;
      times.trip[i] = c.stages > c.held_stages ? step.round_trip / (c.stages - c.held_stages) * card.cycle_us : 0;
      times.ends[i] = (c.is_dependent ? card.dependent_launch_us : card.launch_us) +
                      (ends.start - ends.fill + ends.store + ends.gather) * card.cycle_us;
      times.banks[i] = c.cluster_ctas * card.bank_byte_us * (1 + apart_cost(c, card)) *
                       (banked_bytes(card, loads.x, c.cluster_n) + banked_bytes(card, loads.w, c.cluster_m));
      times.x_queue[i] = c.cluster_ctas * queued_bytes(c, card, loads.x, c.cluster_n) * card.cycle_us;
      times.w_queue[i] = c.cluster_ctas * queued_bytes(c, card, loads.w, c.cluster_m) * card.cycle_us;
      if (!is_full && alignment == 0) {  // which gives the least values
        busy_gap[i] = ends.busy_gap * card.cycle_us * (c.is_dependent * c.ctas_per_sm);
        own_gap[i] = ends.own_gap * card.cycle_us;
      }
    }
  stages[i] = c.stages, free_steps[i] = card.first_fill_share * c.stages;
  l2_queue_share[i] = c.load_requests ? card.l2_queue_share : 0;
  const double byte_us = c.cluster_ctas / split_k * card.l2_byte_us;
  const Landing landing(c, card);
  x_link_us[i] = byte_us * operands.x_bytes * landing.x_share;
  w_link_us[i] = byte_us * operands.w_bytes * landing.w_share;
  crowding[i] = landing.crowding, closeness[i] = landing.closeness, pj_per_flop[i] = c.energy_share * card.pj_per_flop;
  w_waste[i] = operands.w_is_k_major * card.row_dram_cost * c.tile_n;
  uneven_dram_cost[i] = landing.uneven_dram_cost, uncrowded_dram_cost[i] = landing.uncrowded_dram_cost;
  doubling_dram_cost[i] = landing.doubling_dram_cost * (c.ctas_per_sm > 1);
  packed_dram_cost[i] = landing.packed_dram_cost;
}

// It follows `price`, and leaves out whatever would cost more to work out than it would save.
#if defined(__x86_64__) && defined(__GLIBC__)
[[gnu::target_clones("avx2", "default")]]
#endif
size_t Floors::evaluate(const std::vector<const Block*>& blocks, const Rates& card, const Product& p, Hope* found) {
  const float m = p.m, most_m = ceil(p.most_m), n = p.n, k = p.k, matrices = p.matrices;
  const float x_bytes = p.x_bytes, w_bytes = p.w_bytes, flops = 2 * p.matrices * p.m * p.n * p.k;
  const float cold_x_us = (p.x_bytes - p.kept_x_bytes) * card.dram_byte_us, w_us = p.w_bytes * card.dram_byte_us;
  const auto straddled = [&](bool is_k_major, double alignment_bytes) {
    return dram_waste(card, 1, 1, is_k_major, LINE_BYTES, alignment_bytes);
  };
  const float once_us = cold_x_us * (1 + straddled(p.operands.x_is_k_major, p.x_alignment_bytes)) +
                        w_us * (1 + straddled(p.operands.w_is_k_major, p.w_alignment_bytes)) +
                        (p.out_bytes - p.kept_out_bytes) * card.dram_byte_us;
  const float droop = p.droop, idle_cost = card.idle_bank_cost;
  const float crowded_early_us = card.crowded_prefetch_us, uncrowded_early_us = card.prefetch_us;
  const float early_share = min(card.prefetch_share, 1), reread_share = card.reread_share;
  const float plain_dram_cost = card.plain_dram_cost;
  const float gpcs = card.gpcs, contention = card.gpc_contention, later = card.later_wave_share;
  const float stores_us = card.l2_store_cost * p.out_bytes * card.l2_byte_us;
  const float hot_cycles = card.hot_line_cycles, first_cycles = card.first_line_cycles, spread = card.hot_spread_bytes;
  const float crowded_us = card.crowded_launch_us, fill_steps = card.fill_steps, dram_share = card.pipeline_dram_share;
  const float bunching = p.bunching, pj_us = card.pj_us * p.throttling, pj_per_byte = card.l2_pj_per_byte;
  const float slice_us = card.slice_us, sum_bytes = SUM_BYTES * p.matrices * p.m * p.n;
  const float exact_units = p.is_grouped || max(max(p.m, p.n), p.k) >= EXACT ? 0 : EXACT;

  const double most_aligned_bytes = max(p.x_alignment_bytes, p.w_alignment_bytes);
  const int alignment = (most_aligned_bytes < 128) + (most_aligned_bytes < 64) + (most_aligned_bytes < 32);

  // The grids come first, in a loop of their own: one loop for all would wait on its long chain of divisions.
  const std::unique_ptr<Grids[]> all_grids(new Grids[blocks.size()]);
  for (size_t place = 0; place < blocks.size(); ++place) {
    const Block& b = *blocks[place];
    Grids g;
    for (int i = 0; i < SIZE; ++i) {
      const float units_m = whole(m / b.unit_m[i]), units_n = whole(n / b.unit_n[i]);
      const float units = matrices * units_m * units_n * b.slices[i], resident = b.places[i] * b.ctas_per_sm[i];
      const float waves = whole(units / resident), last_units = units - (waves - 1) * resident;
      const float depth = k / b.unit_k[i], steps = whole(depth);
      // A sliced last wave has shorter steps, and more units.
      const float sliced = b.slices_last_wave[i];
      const float slices = greater(sliced * lesser(whole_below(resident / last_units), steps), 1);
      const float all_units = units + last_units * (slices - 1), mean_share = (waves - 1 + 1 / slices) / waves;
      g.units_m[i] = units_m, g.units_n[i] = units_n, g.units[i] = all_units, g.waves[i] = waves;
      g.running[i] = lesser(b.is_persistent[i] > sliced ? whole(units / waves) : all_units, resident);
      g.k[i] = k * mean_share, g.depth[i] = depth * mean_share;
      g.steps[i] = (waves - 1) * steps + whole(steps / slices);
      g.slices[i] = slices, g.summed_share[i] = last_units / units * slices;

      const bool is_rejected = (most_m < b.least_m[i]) | (n < b.least_n[i]) | (k < b.least_k[i]);
      const bool is_exact = (units < exact_units) & (units > b.splitting_units[i]);
      const bool misfits = (all_units < b.least_units[i]) | (units > b.most_units[i]) | (slices == sliced);
      g.factor[i] = is_rejected | (is_exact & misfits) ? NEVER : is_exact & (n >= b.tile_n[i]) ? DOWN : 0;
    }
    all_grids[place] = g;
  }

  size_t count = 0;
  for (size_t place = 0; place < blocks.size(); ++place) {
    const Block& b = *blocks[place];
    const Grids& g = all_grids[place];
    int accepted = 0;
    for (const float factor : g.factor) accepted += factor < NEVER;
    if (!accepted) continue;
    const Block::Times &full = b.by_alignment[alignment].full, &partial = b.by_alignment[alignment].partial;
    Row floors_us;
    for (int i = 0; i < SIZE; ++i) {
      const float units_m = g.units_m[i], units_n = g.units_n[i], units = g.units[i], running = g.running[i];
      const float waves = g.waves[i], depth = g.depth[i], steps = g.steps[i];
      const float dependent = b.is_dependent[i], resident = b.places[i] * b.ctas_per_sm[i];
      const float fill = running / resident, crowded = 2 * running > resident ? dependent : 0;
      const float unevenness = crowded * (resident / running - 1);

      const float is_full = m >= b.tile_m[i] ? 1 : 0;
      const auto of = [&](const Row& if_full, const Row& if_not) {
        return is_full * if_full[i] + (1 - is_full) * if_not[i];
      };
      const float reread_us = reread_share * (cold_x_us * (1 - 1 / units_n) + w_us * (1 - 1 / units_m));
      const float stream_us = once_us + reread_us + w_us * b.w_waste[i];
      const float uncrowded_cost = b.doubling_dram_cost[i] * fill + b.uncrowded_dram_cost[i] * bunching;
      const float dram_cost = b.uneven_dram_cost[i] * unevenness + dependent * b.packed_dram_cost[i] +
                              (dependent - crowded) * uncrowded_cost + (1 - dependent) * plain_dram_cost;
      // Where more is read than this, more is fetched early too, but never more than the excess.
      const float early_us =
          lesser(crowded * crowded_early_us + (dependent - crowded) * uncrowded_early_us, stream_us * early_share);
      const float dram_us = stream_us * (1 + dram_cost) - (m <= 2 * b.tile_m[i] ? early_us : 0);

      const float busy_steps = dependent * steps * greater(crowded * b.ctas_per_sm[i], 1) +
                               (1 - dependent) * whole(units / b.places[i]) * depth;
      const float step_us = of(full.busy, partial.busy);
      const float busy_us =
          busy_steps * (step_us + crowded * fill * of(full.shared, partial.shared)) + (waves - 1) * b.busy_gap[i];
      const float own_us = steps * of(full.own, partial.own) + (waves - 1) * b.own_gap[i];
      const float pipeline_us =
          greater(steps - b.free_steps[i], 0) * of(full.trip, partial.trip) + dram_share * dram_us;
      const float sm_fourth =
          fourth(1 + dependent * droop) *
          __builtin_sqrtf(fourth(busy_us * busy_us) + fourth(own_us * own_us) + fourth(pipeline_us * pipeline_us));

      const float as_if_running = greater(running * (1 + b.crowding[i] * unevenness), gpcs);
      const float sharers = (as_if_running / gpcs - 1) * b.closeness[i];
      const float wave_us = lesser(m, b.tile_m[i]) * b.x_link_us[i] * units_m / (units_m + sharers) +
                            b.tile_n[i] * b.w_link_us[i] * units_n / (units_n + sharers);
      const float later_waves = (units / running - 1) * (1 + dependent * (later - 1));
      const float link_us =
          as_if_running * g.k[i] * wave_us * (1 + later_waves) * (1 + dependent * contention * fill) + stores_us;
      const float all_steps = units * (dependent ? steps / waves : depth);
      const float in_flight = lesser(b.stages[i] * waves / steps, 1);
      const float idle = b.ctas_per_sm[i] == 1 ? dependent * (resident / running - 1) : 0;
      const float banks_us = all_steps * of(full.banks, partial.banks) * (1 + idle_cost * idle);
      const float x_queue = all_steps * of(full.x_queue, partial.x_queue) / (x_bytes * in_flight + spread);
      const float w_queue = all_steps * of(full.w_queue, partial.w_queue) / (w_bytes * in_flight + spread);
      const float power_us = (flops * b.pj_per_flop[i] + (x_bytes * units_n + w_bytes * units_m) * pj_per_byte) * pj_us;

      const float loop_fourth = sm_fourth + fourth(link_us) + fourth(banks_us) +
                                fourth((x_queue + w_queue) * hot_cycles) + fourth(dram_us) + fourth(power_us);
      const float start_us =
          crowded * crowded_us + fill_steps * step_us * lesser(depth, 1) + w_queue * in_flight * first_cycles;
      const float summing_us = b.slices_last_wave[i] * (b.summing_us[i] + dependent * slice_us * g.slices[i] +
                                                        g.summed_share[i] * sum_bytes * b.sum_byte_us[i]);
      const float loop_us = __builtin_sqrtf(__builtin_sqrtf(loop_fourth));
      const float l2_queue_us = b.l2_queue_share[i] * banks_us;
      const float floor_us = of(full.ends, partial.ends) + start_us + loop_us + l2_queue_us + summing_us;
      floors_us[i] = floor_us < NEVER ? g.factor[i] * floor_us : 0;
    }
    for (int i = 0; i < SIZE; ++i) {
      found[count] = {floors_us[i], b.kernels[i]};
      count += g.factor[i] < NEVER;
    }
  }
  return count;
}

std::vector<Floors::Hope> Floors::hopes(const Rates& card, const Product& product) const {
  std::vector<const Block*> reached(blocks_.size());
  size_t count = 0;
  for (size_t place = 0; place < blocks_.size(); ++place) {
    reached[count] = &blocks_[place];
    count += reaches_[place].holds(product);
  }
  reached.resize(count);
  std::vector<Hope> found(SIZE * count);
  found.resize(evaluate(reached, card, product, found.data()));
  return found;
}

}  // namespace kirigemm::pricing
