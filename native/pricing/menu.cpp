#include "pricing/menu.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

#include "pricing/price.h"

namespace kirigemm::pricing {
namespace {

struct Priced {
  double kernel_us;
  int kernel;
  Terms terms;

  bool operator<(const Priced& other) const {
    return kernel_us < other.kernel_us || (kernel_us == other.kernel_us && kernel < other.kernel);
  }
};

constexpr double NEVER = std::numeric_limits<double>::infinity();

// Gives infinity for a kernel that the shape rejects.
[[gnu::flatten]] Priced priced(const Menu& menu, const Product& product, int kernel) {
  const Counts& counts = menu.kernels[kernel];
  const Grid grid(counts, product);
  if (rejection(counts, product, grid) != Rejection::NONE) return {NEVER, -1, {}};
  const Terms terms = price(counts, menu.card, product, grid);
  return {terms.latency_us(), kernel, terms};
}

// Finds what most limits a kernel: one of the side-by-side terms, or after those the launch, or the copies.
int bound(const Terms& terms, const Surroundings& around) {
#define KIRIGEMM_VALUE(name) terms.name,
  const double times_us[] = {KIRIGEMM_SIDE_BY_SIDE(KIRIGEMM_VALUE) terms.latency_us() - terms.loop_us};
  if (around.copy_us + around.expansion_us > terms.latency_us()) return std::size(times_us);
  const int longest = std::max_element(std::begin(times_us), std::end(times_us)) - times_us;
  // The power limit acts by slowing the multiplies, and bounds a kernel where it adds a twentieth to them.
  constexpr int MULTIPLY = 0, POWER = std::size(times_us) - 2;
  return longest == MULTIPLY && norm4(terms.multiply_us, terms.power_us) > 1.05 * terms.multiply_us ? POWER : longest;
}

Pick picked(const Menu& menu, const Shape& shape, const Product& product, int kernel, const Terms& terms) {
  const Counts& counts = menu.kernels[kernel];
  const Surroundings around(menu.card, menu.operands, shape);
  const Grid grid(counts, product);
  // How many units a grouped product has is known only when it runs, so it gets the whole card.
  const bool is_split = grid.reduction == reduction::CLUSTER && grid.split_k > 1;
  const double clusters = is_split ? grid.units : shape.groups ? grid.resident : grid.running;
  return {kernel,   around.latency_us(terms.latency_us()), bound(terms, around),
          clusters, raster_width(counts, product, grid),   stages(counts, menu.card, product, grid)};
}

}  // namespace

Menu::Menu(const Card& card, const OperandTypes& operands, std::vector<Counts> given)
    : card(card), operands(operands), kernels(std::move(given)), floors(this->card, operands, kernels) {}

Pick Menu::best(const Shape& shape) const {
  const Product product(card, operands, shape);
  std::vector<Floors::Hope> hopes = floors.hopes(card, product);
  if (hopes.empty()) return {};
  // The kernel with the lowest known floor is nearly the best, and so rules out most of the others.
  const auto key = [](const Floors::Hope& hope) { return hope.floor_us ? hope.floor_us : NEVER; };
  const int first =
      std::min_element(hopes.begin(), hopes.end(), [&](auto a, auto b) { return key(a) < key(b); })->kernel;
  Priced best = priced(*this, product, first);
  for (const Floors::Hope& hope : hopes)
    if (hope.floor_us <= best.kernel_us && hope.kernel != first)
      best = std::min(best, priced(*this, product, hope.kernel));
  return best.kernel < 0 ? Pick{} : picked(*this, shape, product, best.kernel, best.terms);
}

bool Menu::might_beat(const Shape& shape, double latency_us) const {
  const Surroundings around(card, operands, shape);
  if (around.latency_us(0) >= latency_us) return false;
  const std::vector<Floors::Hope> hopes = floors.hopes(card, Product(card, operands, shape));
  return std::any_of(hopes.begin(), hopes.end(),
                     [&](const Floors::Hope& hope) { return around.latency_us(hope.floor_us) < latency_us; });
}

std::vector<Pick> Menu::ranked(const Shape& shape, size_t most) const {
  if (most == 1) {
    const Pick first = best(shape);
    return std::vector<Pick>(first.kernel >= 0, first);
  }
  const Product product(card, operands, shape);
  std::vector<Priced> all;
  for (int kernel = 0; kernel < static_cast<int>(kernels.size()); ++kernel)
    if (const Priced each = priced(*this, product, kernel); each.kernel >= 0) all.push_back(each);
  std::sort(all.begin(), all.end());
  std::vector<Pick> picks;
  for (size_t place = 0; place < std::min(most, all.size()); ++place)
    picks.push_back(picked(*this, shape, product, all[place].kernel, all[place].terms));
  return picks;
}

std::vector<int> Menu::rejections(const Shape& shape) const {
  const Product product(card, operands, shape);
  std::vector<int> reasons;
  for (const Counts& counts : kernels)
    reasons.push_back(static_cast<int>(rejection(counts, product, Grid(counts, product))));
  return reasons;
}

Pick Menu::pick(const Shape& shape, int kernel) const {
  const Counts& counts = kernels.at(kernel);
  const Product product(card, operands, shape);
  return picked(*this, shape, product, kernel, price(counts, card, product, Grid(counts, product)));
}

Details Menu::details(const Shape& shape, int kernel) const {
  const Counts& counts = kernels.at(kernel);
  const Product product(card, operands, shape);
  const Surroundings around(card, operands, shape);
  const Grid grid(counts, product);
  const Terms terms = price(counts, card, product, grid);
  Details all{};
  static_cast<Terms&>(all) = terms;
  all.latency_us = around.latency_us(terms.latency_us());
  all.copy_us = around.copy_us;
  all.copied_x_bytes = around.copied_x_bytes;
  all.copied_w_bytes = around.copied_w_bytes;
  all.expansion_us = around.expansion_us;
  all.roofline_us = around.roofline_us;
  const double tiles_m = product.is_grouped ? grid.units_m * counts.cluster_m : ceil(product.m / counts.tile_m);
  all.tiles = round(product.matrices * tiles_m) * ceil(product.n / counts.tile_n);
  all.waves = grid.waves;
  all.steps = grid.steps;
  all.steps_per_sm = grid.steps * ceil(grid.units / counts.places);
  return all;
}

void Menu::latencies_us(const Rates& other, size_t count, const int64_t* which, const Shape* shapes,
                        double* out) const {
  for (size_t row = 0; row < count; ++row) {
    const Counts& counts = kernels.at(which[row]);
    const Product product(other, operands, shapes[row]);
    const double kernel_us = price(counts, other, product, Grid(counts, product)).latency_us();
    out[row] = Surroundings(other, operands, shapes[row]).latency_us(kernel_us);
  }
}

}  // namespace kirigemm::pricing
