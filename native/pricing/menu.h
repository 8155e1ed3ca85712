// A menu is the kernels that can run one kind of product on one card. It prices them, and puts them in order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "pricing/floors.h"
#include "pricing/product.h"

namespace kirigemm::pricing {

// Holds what a caller needs of one kernel on one shape. `bound` is a place among the side-by-side terms, or past them.
struct Pick {
  int kernel = -1;
  double latency_us;
  int bound;
  double clusters, raster_width, stages;  // which complete a persistent kernel's config
};

#define KIRIGEMM_DETAILS(X) \
  X(latency_us) \
  X(copy_us) X(copied_x_bytes) X(copied_w_bytes) X(expansion_us) X(roofline_us) X(tiles) X(waves) X(steps) \
      X(steps_per_sm)

struct Details : Terms {
  KIRIGEMM_DETAILS(KIRIGEMM_MEMBER)
};

struct Menu {
  Rates card;
  OperandTypes operands;
  std::vector<Counts> kernels;  // of two that tie, the earlier comes first
  Floors floors;

  Menu(const Card& card, const OperandTypes& operands, std::vector<Counts> kernels);

  Pick best(const Shape& shape) const;
  bool might_beat(const Shape& shape, double latency_us) const;  // which is quicker to tell
  std::vector<Pick> ranked(const Shape& shape, size_t most) const;
  std::vector<int> rejections(const Shape& shape) const;

  // These price a kernel even on a shape that rejects it.
  Pick pick(const Shape& shape, int kernel) const;
  Details details(const Shape& shape, int kernel) const;
  void latencies_us(const Rates& other, size_t count, const int64_t* which, const Shape* shapes, double* out) const;
};

}  // namespace kirigemm::pricing
