// A grid says how a kernel divides a product among its CTAs, and whether it is worth running there.
#pragma once

#include "pricing/product.h"

namespace kirigemm::pricing {

// Says whether so few tiles with so long a k do best to add up their slices in a second kernel.
inline bool wants_second_kernel(double tiles, double steps, double sms) { return steps >= 64 && 4 * tiles <= sms; }

// Gives the deepest split that fits the card and leaves each CTA eight steps. A tree takes only certain splits.
inline double filling_split(double tiles, double steps, double sms, bool has_second_kernel) {
  const double most = max(min(floor(sms / tiles), floor(steps / 8)), 1);
  if (has_second_kernel || most <= 4) return most;
  return most >= 16 ? 16 : most >= 12 ? 12 : most >= 8 ? 8 : most >= 6 ? 6 : 4;
}

// Counts the spans of all the filled groups under one routing. Chance makes that count vary.
struct Spans {
  double mean = 0, variance = 0;

  // Rows fall into groups by chance alone, so sizes lie within about sqrt(m) of m.
  static Spans even(const Product& p, double unit_m) {
    const double nearest = max(round(p.m / unit_m), 1), range = min(3.5 * sqrt(p.m), unit_m);
    const double one_more = clamp(0.5 + (p.m - nearest * unit_m) / range, 0, 1);
    return {p.most_matrices * (nearest + one_more), p.most_matrices * one_more * (1 - one_more)};
  }

  // Sizes vary widely, so a large group ends anywhere in its last span.
  static Spans uneven(const Product& p, double unit_m) {
    return {p.matrices * norm8(1, p.m / unit_m + 0.5), p.matrices * min(square(p.m / unit_m), 1) / 12};
  }

  // Gives the mean count of waves, if a span takes so much of one. The count of spans is taken to spread evenly.
  double waves(double each) const {
    const auto area = [](double x) { return (floor(x) + 1) * (x - floor(x) / 2); };  // under `ceil`, from 0 to x
    const double middle = mean * each, reach = sqrt(3 * variance) * each;
    if (reach < 1e-3 || middle > 1e6) return ceil(round(mean) * each - 1e-9);
    return max((area(middle + reach) - area(middle - reach)) / (2 * reach), 1);
  }
};

// A unit is the work of one cluster, or of one CTA where there are no clusters.
struct Grid {
  double unit_m, unit_n;
  double units_m, units_n;  // of one matrix
  double split_k, reduction;
  double split_share = 1;  // of the tiles, those that are split
  double units;
  double resident;  // units that fit on the card at once
  double waves;
  double running;  // units in a wave
  double steps;    // of one unit
  double depth;    // the same, with a last step that is partly empty as a fraction

  Grid(const Counts& c, const Product& p)
      : unit_m(c.tile_m * c.cluster_m), unit_n(c.tile_n * c.cluster_n), split_k(c.split_k), reduction(c.reduction) {
    const Spans even = p.is_grouped ? Spans::even(p, unit_m) : Spans();
    const Spans uneven = p.is_grouped ? Spans::uneven(p, unit_m) : Spans();
    units_m = p.is_grouped ? expected(even.mean, uneven.mean) / p.matrices : ceil(p.m / unit_m);
    units_n = ceil(p.n / unit_n);
    units = round(p.matrices * units_m) * units_n;
    if (!split_k) {
      const double all_steps = ceil(p.k / c.step_k);
      if (reduction == reduction::LAST && wants_second_kernel(units, all_steps, c.places))
        reduction = reduction::KERNEL;
      split_k = filling_split(units, all_steps, c.places, reduction == reduction::KERNEL);
    }
    if (reduction != reduction::CLUSTER) units *= split_k;
    depth = p.k / (c.step_k * split_k);
    steps = ceil(depth);
    resident = c.places * c.ctas_per_sm;
    waves = ceil(units / resident);
    if (p.is_grouped) {
      const double each = units_n * (reduction == reduction::CLUSTER ? 1 : split_k) / resident;
      waves = expected(even.waves(each), uneven.waves(each));
    }
    // Persistent CTAs are the fewest that need no more waves: each has as much to do, and more bandwidth to do it with.
    running = min(c.is_persistent ? ceil(units / waves) : units, resident);
    if (reduction == reduction::LAST_WAVE) slice_last_wave();
  }

 private:
  static double expected(double if_even, double if_uneven) { return if_uneven + 0.6 * (if_even - if_uneven); }

  // Cuts the last wave's units along k into as many slices as fill the card. The steps become a mean over the waves.
  void slice_last_wave() {
    const double whole = (waves - 1) * resident, sliced = units - whole;
    split_k = min(floor(resident / sliced), steps);
    split_share = sliced / units;
    units = whole + sliced * split_k;
    running = min(units, resident);
    depth = (depth * (waves - 1) + depth / split_k) / waves;
    steps = (steps * (waves - 1) + ceil(steps / split_k)) / waves;
  }
};

// The order is that of `REJECTIONS` in kernels/counts.py.
enum class Rejection { NONE, OVERSIZE, SHORT_K, IDLE, NEEDLESS_SPLIT, OUTGROWN, ALIGNED };

inline Rejection rejection(const Counts& c, const Product& p, const Grid& g) {
  if (p.most_m < c.least_m || p.n < c.least_n) return Rejection::OVERSIZE;
  if (c.needs_misalignment && p.is_aligned()) return Rejection::ALIGNED;
  if (p.k < c.least_k) return Rejection::SHORT_K;
  if (g.units < c.least_units) return Rejection::IDLE;
  if (g.units > c.most_units || (g.reduction == reduction::LAST_WAVE && g.split_k == 1))
    return Rejection::NEEDLESS_SPLIT;
  return p.m > c.outgrown_m && p.n > c.outgrown_n && g.units > c.outgrown_units ? Rejection::OUTGROWN : Rejection::NONE;
}

// Gives enough stages to keep DRAM busy, and no more. Once loads queue, each GPC gets an equal share of the bandwidth
// whatever its number of CTAs, and the fullest finishes late. Short of that, each CTA gets an equal share.
inline double stages(const Counts& c, const Rates& card, const Product& p, const Grid& g) {
  constexpr double AHEAD_US = 1.6;  // about twice the latency of a busy DRAM
  if (!c.is_persistent || (p.matrices > 1 && !p.is_grouped)) return c.stages;
  const double ctas = g.running * c.cluster_ctas;
  const double w_bytes = ctas * c.tile_n * c.step_k * p.operands.w_bytes / ceil(p.m / c.tile_m);
  return min(max(round(AHEAD_US * card.dram_gb_per_s * 1e3 / w_bytes), 3) + c.held_stages, c.stages);
}

// Gives the width of a raster group, in units along m or along n, at which a wave reads the fewest distinct bytes.
inline double raster_width(const Counts& c, const Product& p, const Grid& g) {
  const double units_m = ceil(g.units_m);
  const double across = c.rasters_m ? units_m : g.units_n, along = c.rasters_m ? g.units_n : units_m;
  // In one wave, neighbouring pairs do best to share the operand that is not multicast.
  if (g.running == g.units && c.cluster_m * c.cluster_n > 1) return (c.cluster_m > 1) == !!c.rasters_m ? 1 : across;
  const double x_bytes = g.unit_m * p.operands.x_bytes, w_bytes = g.unit_n * p.operands.w_bytes;
  const double best = sqrt(g.running * (c.rasters_m ? w_bytes / x_bytes : x_bytes / w_bytes));
  if (along * best <= g.running) return 1;  // a wave spans the whole of one operand, so the other is read once
  return ceil(across / max(round(across / best), 1));
}

}  // namespace kirigemm::pricing
