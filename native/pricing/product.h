// This file holds what follows from a product's sizes, whichever kernel runs it.
#pragma once

#include <cstdint>

#include "pricing/arithmetic.h"
#include "pricing/records.h"

namespace kirigemm::pricing {

constexpr double LINE_BYTES = 128, SECTOR_BYTES = 32, VECTOR_BYTES = 16, SUM_BYTES = 4;

// Gives the largest power of two, up to a cache line, on a multiple of which every row of a matrix starts.
inline double alignment_bytes(double length, double bits) {
  const auto all_bits = static_cast<uint64_t>(min(length * bits, 0x1p63)) | static_cast<uint64_t>(8 * LINE_BYTES);
  return static_cast<double>(all_bits & -all_bits) / 8;
}

// Holds a card with its rates turned into costs, since dividing by them for every kernel would be slow.
struct Rates : Card {
  double cycle_us, latency_cycles;
  double smem_byte_cycles, load_byte_cycles, cold_byte_cycles, store_byte_cycles, gather_byte_cycles;
  double l2_byte_us, bank_byte_us, dram_byte_us, pj_us;

  explicit Rates(const Card& card)
      : Card(card),
        cycle_us(1 / (clock_mhz * clock_share)),
        latency_cycles(load_latency_us / cycle_us),
        smem_byte_cycles(1 / smem_bytes_per_cycle),
        load_byte_cycles(1 / load_bytes_per_cycle),
        cold_byte_cycles(1 / cold_bytes_per_cycle),
        store_byte_cycles(1 / store_bytes_per_cycle),
        gather_byte_cycles(1 / gather_bytes_per_cycle),
        l2_byte_us(1e-3 / (l2_gb_per_s * l2_share)),
        bank_byte_us(1e-3 / (l2_gb_per_s * l2_bank_share)),
        dram_byte_us(1e-3 / (dram_gb_per_s * dram_share)),
        pj_us(1e-6 / power_limit_w) {}
};

// Prices one launch that reads and writes so many bytes in all.
inline double pass_us(const Rates& card, double moved_bytes) {
  constexpr double SHARE = 0.9;  // of the rate at which a product streams, as the copy kernel was timed on an H200
  const double trips_us = 2 * card.load_latency_us;  // of the first load, and of the last store
  return card.launch_us + trips_us + moved_bytes * card.dram_byte_us / SHARE;
}

struct Product {
  OperandTypes operands;
  double m, n, k;        // of one matrix. Of a grouped product, m is a filled group's mean
  double matrices;       // the batch, or the filled groups
  double most_matrices;  // the filled groups, when chance fills more than usual
  double most_m;         // the same as m, or the rows of one of the larger groups
  bool is_grouped;
  double x_bytes, w_bytes, out_bytes;  // of all the matrices
  double x_alignment_bytes, w_alignment_bytes, out_alignment_bytes;
  double kept_x_bytes, kept_out_bytes;  // which pass from kernel to kernel through the cache
  double bunching;                      // how raggedly its stream from DRAM ends, which is little for a short one
  double throttling;                    // how much of the power limit it feels, which is little for a short product
  double droop;                         // the share by which the Hopper kernel's cycles grow under its own load

  // An empty size is priced as 1.
  Product(const Rates& card, const OperandTypes& o, const Shape& shape)
      : operands(o), n(max(shape.n, 1)), k(max(shape.k, 1)), is_grouped(shape.groups > 1) {
    const double rows = max(shape.m, 1);
    matrices = is_grouped ? shape.groups : max(shape.batch, 1);
    m = is_grouped ? rows / matrices : rows;
    most_matrices = is_grouped ? min(matrices + sqrt(matrices * max(m - 1, 0) / (m * m * m)), rows) : matrices;
    most_m = is_grouped ? min(2 * m + 2 * sqrt(m), rows) : m;
    x_bytes = matrices * m * k * o.x_bytes;
    w_bytes = matrices * n * k * o.w_bytes;
    out_bytes = matrices * m * n * o.out_bytes;
    x_alignment_bytes = as_read(alignment_bytes(o.x_is_k_major ? k : rows, o.x_bits));
    w_alignment_bytes = o.w_is_blocked ? LINE_BYTES : as_read(alignment_bytes(o.w_is_k_major ? k : n, o.w_bits));
    out_alignment_bytes = alignment_bytes(n, 8 * o.out_bytes);

    const double cache_bytes = max(card.l2_bytes, card.llc_bytes);
    kept_x_bytes = x_bytes * max(1 - x_bytes / (card.x_kept_share * cache_bytes), 0);
    kept_out_bytes = out_bytes * max(1 - out_bytes / (card.out_kept_share * cache_bytes), 0);
    const double length = square((x_bytes + w_bytes + out_bytes - kept_x_bytes - kept_out_bytes) * card.dram_byte_us);
    bunching = length / (length + square(card.bunching_onset_us));
    const double peak_us = 2 * matrices * m * n * k / o.peak_flops_per_us;
    throttling = peak_us / (peak_us + card.throttle_onset_us);
    droop = card.droop_cost * peak_us / (peak_us + card.droop_onset_us);
  }

  bool is_aligned() const { return min(x_alignment_bytes, w_alignment_bytes) == LINE_BYTES; }

 private:
  // An input that has to be copied is given whole lines.
  double as_read(double bytes) const { return operands.aligns_inputs && bytes < VECTOR_BYTES ? LINE_BYTES : bytes; }
};

// What every kernel of a menu pays alike.
struct Surroundings {
  double copied_x_bytes = 0, copied_w_bytes = 0;
  double copy_us = 0, expansion_us = 0;
  double roofline_us;

  Surroundings(const Rates& card, const OperandTypes& o, const Shape& shape) {
    const double rows = shape.batch * shape.m, weight_rows = (shape.groups ? shape.groups : shape.batch) * shape.n;
    const double x_elements = rows * shape.k, w_elements = weight_rows * shape.k;
    const double moved_bytes = x_elements * o.x_bytes + w_elements * o.w_bytes + rows * shape.n * o.out_bytes;
    constexpr double PAST_ROUNDING = 1 + 1e-9;
    roofline_us =
        PAST_ROUNDING * max(2 * x_elements * shape.n / o.peak_flops_per_us, moved_bytes / card.dram_gb_per_s / 1e3);
    if (!x_elements || !w_elements) return;

    if (o.stored_x_bytes) expansion_us += pass_us(card, x_elements * (o.stored_x_bytes + o.x_bytes));
    if (o.stored_w_bytes) expansion_us += pass_us(card, w_elements * (o.stored_w_bytes + o.w_bytes));
    if (!o.aligns_inputs) return;
    if (!o.stored_x_bytes)
      copied_x_bytes = x_elements * o.x_bytes * copies(shape, shape.m, o.x_bits, o.x_is_k_major, o.turns_x);
    if (!o.stored_w_bytes && !o.w_is_blocked)
      copied_w_bytes = w_elements * o.w_bytes * copies(shape, shape.n, o.w_bits, o.w_is_k_major, o.turns_w);
    if (copied_x_bytes || copied_w_bytes) copy_us = pass_us(card, 2 * (copied_x_bytes + copied_w_bytes));
  }

  double latency_us(double kernel_us) const { return max(kernel_us, roofline_us) + copy_us + expansion_us; }

 private:
  // Gives 1 for an input that is copied, a little more if it is also transposed, and otherwise 0.
  static double copies(const Shape& shape, double rows, double bits, bool is_k_major, bool turns) {
    constexpr double TRANSPOSING = 1.28;
    if (turns && rows > 1 && shape.k > 1) return TRANSPOSING;
    const double length = is_k_major ? shape.k : rows, lines = is_k_major ? rows : shape.k;
    return alignment_bytes(length, bits) < VECTOR_BYTES && (lines > 1 || shape.batch > 1);
  }
};

}  // namespace kirigemm::pricing
