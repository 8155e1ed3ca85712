// A floor is a quick lower bound on a kernel's price. A selection prices only the few kernels whose floors are below
// the best price so far, so floors change how long it takes, and never its answer.
#pragma once

#include <cstddef>
#include <vector>

#include "pricing/product.h"

namespace kirigemm::pricing {

class Floors {
 public:
  struct Hope {
    float floor_us;
    int kernel;
  };

  Floors(const Rates& card, const OperandTypes& operands, const std::vector<Counts>& kernels);

  // Lists every kernel that the product accepts, and perhaps a few more.
  std::vector<Hope> hopes(const Rates& card, const Product& product) const;

 private:
  static constexpr int SIZE = 8;
  static constexpr int ALIGNMENTS = 4;  // of 128, 64, 32 and 16 bytes
  using Row = float[SIZE];

  // Holds a few kernels' coefficients side by side in single precision, so that the compiler can vectorise their loop.
  struct Block {
    int kernels[SIZE];
    double lowest_m, lowest_n, lowest_k, highest_outputs;  // outside these, the shape rejects all the kernels
    double outgrown_m, outgrown_n, outgrown_outputs;       // and past all three of these
    double widest_m, widest_n, lowest_outputs;             // as do fewer outputs, with a unit's padding
    bool takes_aligned;

    // The shapes that a kernel accepts, and its grid.
    Row least_m, least_n, least_k, least_units, most_units;
    Row tile_m, tile_n, unit_m, unit_n, unit_k, slices;
    Row splitting_units;               // up to which it chooses its own split
    Row slices_last_wave, summing_us;  // 1 if it slices its last wave, and the least time to add the slices up
    Row sum_byte_us;                   // more, for each byte of them
    Row places, ctas_per_sm, is_persistent, is_dependent;

    // Its times in microseconds, for a tile that m fills and for the emptiest that it accepts, by the inputs'
    // alignment.
    struct Times {
      Row busy, shared, queue, own, ends, trip, banks, x_queue, w_queue;
    } full[ALIGNMENTS], partial[ALIGNMENTS];
    Row busy_gap, own_gap, free_steps;

    Row x_link_us, w_link_us;  // for an element of each of a unit's rows
    Row stages, crowding, closeness, pj_per_flop, w_waste;
    Row uneven_dram_cost, doubling_dram_cost, packed_dram_cost, uncrowded_dram_cost;

    void set(int place, int kernel, const Counts& counts, const Rates& card, const OperandTypes& operands);
  };

  static size_t evaluate(const std::vector<Block>& blocks, const Rates& card, const Product& product, Hope* found);

  std::vector<Block> blocks_;
};

}  // namespace kirigemm::pricing
