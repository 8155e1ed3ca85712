// This is `kirigemm._native_pricing`, which needs no driver and shares no code with the runtime.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "pricing/grid.h"
#include "pricing/menu.h"

namespace nb = nanobind;
using namespace kirigemm::pricing;

namespace {

template <typename Element, int... Sizes>
using Array = nb::ndarray<Element, nb::shape<Sizes...>, nb::c_contig, nb::device::cpu>;

// Python gives a record as an array of its fields, in the order of the names that this module lists.
template <typename Record>
using One = Array<const double, sizeof(Record) / sizeof(double)>;
template <typename Record>
using Many = Array<const double, -1, sizeof(Record) / sizeof(double)>;

template <typename Record>
Record record(const double* fields) {
  Record made;
  std::memcpy(&made, fields, sizeof made);
  return made;
}

const Shape* rows(const Many<Shape>& shapes, size_t wanted) {
  if (shapes.shape(0) != wanted) throw nb::value_error("The arrays differ in length.");
  return reinterpret_cast<const Shape*>(shapes.data());
}

// Takes a Python function of a shape's five numbers.
template <typename Result, typename... Others>
auto on_shape(Result (Menu::*method)(const Shape&, Others...) const) {
  return [method](const Menu& menu, double m, double n, double k, double batch, double groups, Others... others) {
    return (menu.*method)({m, n, k, batch, groups}, others...);
  };
}

nb::object whole(double value) { return nb::steal(PyLong_FromDouble(value)); }

}  // namespace

#define NAME(name) names.append(#name);
#define NAMES(fields) \
  [] { \
    nb::list names; \
    fields(NAME) return nb::tuple(names); \
  }()
#define DETAIL(name) details[#name] = all.name;

NB_MODULE(_native_pricing, module) {
  nb::set_leak_warnings(false);  // caches hold menus to the end on purpose
  module.attr("CARD") = NAMES(KIRIGEMM_CARD);
  module.attr("OVERHEADS") = NAMES(KIRIGEMM_OVERHEADS);
  module.attr("COUNTS") = NAMES(KIRIGEMM_COUNTS);
  module.attr("OPERAND_TYPES") = NAMES(KIRIGEMM_OPERAND_TYPES);
  module.attr("SIDE_BY_SIDE") = NAMES(KIRIGEMM_SIDE_BY_SIDE);

  module.def("pass_us", [](One<Card> card, double bytes) { return pass_us(Rates(record<Card>(card.data())), bytes); });
  module.def("wants_second_kernel", wants_second_kernel);
  module.def("filling_split", filling_split);

  nb::class_<Pick>(module, "Pick")
      .def_ro("kernel", &Pick::kernel)
      .def_ro("latency_us", &Pick::latency_us)
      .def_ro("bound", &Pick::bound)
      .def_prop_ro("schedule", [](const Pick& pick) {
        return nb::make_tuple(whole(pick.clusters), whole(pick.raster_width), whole(pick.stages));
      });

  nb::class_<Menu>(module, "Menu")
      .def("__init__",
           [](Menu* menu, One<Card> card, One<OperandTypes> operands, Many<Counts> kernels) {
             const auto* first = reinterpret_cast<const Counts*>(kernels.data());
             for (size_t kernel = 0; kernel < kernels.shape(0); ++kernel)
               if (!(first[kernel].loop >= 0 && first[kernel].loop < LOOPS)) throw nb::value_error("No such loop.");
             new (menu) Menu{
                 record<Card>(card.data()), record<OperandTypes>(operands.data()), {first, first + kernels.shape(0)}};
           })
      .def("on", [](const Menu& menu,
                    One<Card> card) { return Menu(record<Card>(card.data()), menu.operands, menu.kernels); })
      .def("best", on_shape(&Menu::best))
      .def("might_beat", on_shape(&Menu::might_beat))
      .def("ranked", on_shape(&Menu::ranked))
      .def("rejections", on_shape(&Menu::rejections))
      .def("pick", on_shape(&Menu::pick))
      .def("details",
           [](const Menu& menu, double m, double n, double k, double batch, double groups, int kernel) {
             const Details all = menu.details({m, n, k, batch, groups}, kernel);
             nb::dict details;
             KIRIGEMM_IN_TURN(DETAIL)
             KIRIGEMM_SIDE_BY_SIDE(DETAIL) KIRIGEMM_DETAILS(DETAIL) DETAIL(l2_hit) DETAIL(llc_hit) return details;
           })
      .def("best_of_many",
           [](const Menu& menu, Many<Shape> shapes, Array<int64_t, -1, 4> schedules, Array<double, -1> latencies_us) {
             rows(shapes, schedules.shape(0));
             const Shape* shape = rows(shapes, latencies_us.shape(0));
             const nb::gil_scoped_release unlocked;
             for (size_t row = 0; row < shapes.shape(0); ++row) {
               const Pick pick = menu.best(shape[row]);
               const double schedule[] = {static_cast<double>(pick.kernel), pick.clusters, pick.raster_width,
                                          pick.stages};
               std::copy(schedule, schedule + 4, &schedules(row, 0));
               latencies_us(row) = pick.latency_us;
             }
           })
      .def("latencies_us", [](const Menu& menu, One<Card> card, Array<const int64_t, -1> kernels, Many<Shape> shapes,
                              Array<double, -1> latencies_us) {
        rows(shapes, kernels.shape(0));
        menu.latencies_us(Rates(record<Card>(card.data())), kernels.shape(0), kernels.data(),
                          rows(shapes, latencies_us.shape(0)), latencies_us.data());
      });
}
