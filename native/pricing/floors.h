// A floor is a quick lower bound on a kernel's price. A selection prices only the few kernels whose floors are below
// the best price so far, so floors change how long it takes, and never its answer.
#pragma once

#include <cstddef>
#include <limits>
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

  // Bounds the shapes that any kernel of a block accepts.
  struct Reach {
    static constexpr double ANY = std::numeric_limits<double>::infinity();
    double lowest_m = ANY, lowest_n = ANY, lowest_k = ANY, highest_outputs = 0;
    double outgrown_m = 0, outgrown_n = 0, outgrown_outputs = 0;  // it ends past all three of these
    double lowest_outputs = ANY, widest_m = 0, widest_n = 0;      // with the padding of so wide a unit
    bool takes_aligned = false;

    void add(const Counts& counts);
    bool holds(const Product& product) const;
  };

  // Holds a few kernels' coefficients side by side in single precision, so that the compiler can vectorise their loop.
  struct alignas(32) Block {
    int kernels[SIZE];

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
      Row busy, shared, own, ends, trip, banks, x_queue, w_queue;
    };
    struct {
      Times full, partial;
    } by_alignment[ALIGNMENTS];
    Row busy_gap, own_gap, free_steps, l2_queue_share;

    Row x_link_us, w_link_us;  // for an element of each of a unit's rows
    Row stages, crowding, closeness, pj_per_flop, w_waste;
    Row uneven_dram_cost, doubling_dram_cost, packed_dram_cost, uncrowded_dram_cost;

    void set(int place, int kernel, const Counts& counts, const Rates& card, const OperandTypes& operands);
  };

  // Holds the grids of a block's kernels on one product.
  struct alignas(32) Grids {
    Row units_m, units_n, units, waves, running;
    Row k, depth;  // of a unit, as means over the waves
    Row steps;     // of all the waves
    Row slices, summed_share;
    Row factor;  // on the floor: just under 1, 0 if it cannot be trusted, and infinite if the kernel is rejected
  };

  static size_t evaluate(const std::vector<const Block*>& blocks, const Rates& card, const Product& product,
                         Hope* found);

  std::vector<Reach> reaches_;  // apart from the blocks, most of which a shape never reads
  std::vector<Block> blocks_;
};

}  // namespace kirigemm::pricing
