// A warm call: describe the torch operands, look their plan up, allocate and launch. kirigemm/warm.py fills the table.
// Whatever is unusual makes it return None before any launch, and Python then takes the call.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "python/bindings.h"
#include "python/dlpack.h"
#include "python/launcher.h"

namespace kirigemm::python {
namespace {

constexpr int max_dims = 8;
constexpr size_t out_slot = 2, max_slots = 6;  // two inputs, the result, and scratch for each of the three
constexpr uintptr_t alignment_bytes = 16;

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

nb::object call(nb::handle function) { return checked(PyObject_CallNoArgs(function.ptr())); }
nb::object interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

// A plan's launches, with the allocations that each call of it needs.
struct WarmPlan {
  struct Step {
    nb::object owner;
    const Launcher* launcher;
    std::array<uint8_t, max_slots> slots;
  };

  WarmPlan(std::vector<nb::object> allocate, const std::vector<std::pair<nb::object, std::vector<uint8_t>>>& launches)
      : allocators(std::move(allocate)) {
    for (const auto& [owner, slots] : launches) {
      Step& step = steps.emplace_back(Step{owner, &nb::cast<const Launcher&>(owner), {}});
      const bool in_range = std::all_of(slots.begin(), slots.end(), [](uint8_t slot) { return slot < max_slots; });
      if (!in_range || slots.size() > max_slots || slots.size() < step.launcher->operands())
        raise(failure(Code::invalid_argument, "a step's slots do not fit its launcher"));
      std::copy(slots.begin(), slots.end(), step.slots.begin());
    }
  }

  Status launch(void* stream, void* const* addresses) const {
    for (const Step& step : steps) {
      void* operands[max_slots];
      for (size_t operand = 0; operand < max_slots; ++operand) operands[operand] = addresses[step.slots[operand]];
      KG_TRY(step.launcher->launch(stream, operands));
    }
    return {};
  }

  std::vector<nb::object> allocators;  // for the slots after those that the caller fills
  std::vector<Step> steps;
};

// What one call's arguments come to.
struct Reading {
  void add(int64_t word) { words[word_count++] = word; }
  void add(nb::object object) { objects[object_count++] = std::move(object); }

  // The key: the tensors' types, devices, alignments, shapes and strides, and then what only Python can compare.
  int64_t words[1 + (out_slot + 1) * (2 + 2 * max_dims)];
  nb::object objects[1 + 3 * 2];
  size_t word_count = 0, object_count = 0;

  void* addresses[max_slots] = {};
  uintptr_t ends[max_slots] = {};
  int32_t device_type = 0, device_id = 0;
  bool requires_grad = false;
};

class WarmCalls {
 public:
  WarmCalls(nb::dict plans, nb::object sparse_type) : plans_(std::move(plans)), sparse_type_(std::move(sparse_type)) {}

  bool knows_torch() const { return api_ != nullptr; }

  void meet_torch(nb::object tensor_type, nb::object parameter_type, nb::object is_grad_enabled,
                  nb::object tracing_state, nb::dict forward_ad, nb::object bump_version) {
    const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return;
    const auto* api = static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    while (api && api->major != dlpack::major_version) api = api->previous;
    if (!api || !api->view) return;
    is_neg_ = tensor_type.attr("is_neg");
    tensor_type_ = std::move(tensor_type);
    parameter_type_ = std::move(parameter_type);
    is_grad_enabled_ = std::move(is_grad_enabled);
    tracing_state_ = std::move(tracing_state);
    forward_ad_ = std::move(forward_ad);
    bump_version_ = std::move(bump_version);
    api_ = api;
  }

  nb::object key(nb::handle a, nb::handle b, nb::handle out, nb::handle config, bool linear) const {
    Reading reading;
    return read(a, b, out, config, linear, reading) ? key_of(reading) : nb::none();
  }

  nb::object run(nb::handle a, nb::handle b, nb::handle out, nb::handle config, bool linear) const {
    Reading reading;
    if (!read(a, b, out, config, linear, reading)) return nb::none();
    // Held from here on, since another thread may evict it.
    const nb::object entry = nb::borrow(PyDict_GetItemWithError(plans_.ptr(), key_of(reading).ptr()));
    if (!entry.is_valid()) {
      if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_TypeError)) throw nb::python_error();
      PyErr_Clear();  // an unhashable config, which Python will name
      return nb::none();
    }
    if (autograd_is_watching(reading) || (!out.is_none() && out_may_overlap(reading))) return nb::none();
    check(check_not_forked());

    const WarmPlan& plan = nb::cast<const WarmPlan&>(entry);
    nb::object arrays[max_slots];
    size_t slot = out_slot;
    if (!out.is_none()) arrays[slot++] = nb::borrow(out);
    for (const nb::object& allocator : plan.allocators) {
      if (slot == max_slots || !allocate(allocator, arrays[slot], reading, slot)) return nb::none();
      ++slot;
    }

    void* stream = nullptr;
    if (api_->current_stream(reading.device_type, reading.device_id, &stream) != 0) throw nb::python_error();
    {
      const nb::gil_scoped_release released;  // a launch blocks while the stream's queue is full
      check(plan.launch(stream, reading.addresses));
    }
    if (!out.is_none()) checked(PyObject_CallOneArg(bump_version_.ptr(), out.ptr()));
    return std::move(arrays[out_slot]);
  }

 private:
  bool read(nb::handle a, nb::handle b, nb::handle out, nb::handle config, bool linear, Reading& reading) const {
    if (!api_) return false;
    const bool a_sparse = a.type().is(sparse_type_), b_sparse = b.type().is(sparse_type_);
    reading.add(linear | a_sparse << 1 | b_sparse << 2);
    reading.add(nb::borrow(config));
    return (a_sparse ? read_sparse(a, reading, 0) : read_tensor(a, reading, 0)) &&
           (b_sparse ? read_sparse(b, reading, 1) : read_tensor(b, reading, 1)) &&
           (out.is_none() || read_tensor(out, reading, out_slot));
  }

  bool read_sparse(nb::handle matrix, Reading& reading, size_t slot) const {
    for (const nb::object& name : sparse_fields_) reading.add(nb::getattr(matrix, name));
    return read_tensor(nb::getattr(matrix, data_name_), reading, slot);
  }

  bool read_tensor(nb::handle object, Reading& reading, size_t slot) const {
    if (!is_plain_tensor(object)) return false;
    // DLPack tells neither of these two.
    if (!checked(PyObject_CallOneArg(is_neg_.ptr(), object.ptr())).is(Py_False)) return false;
    reading.requires_grad |= !nb::getattr(object, requires_grad_name_).is(Py_False);

    dlpack::Tensor tensor;
    if (!view(object, tensor) || tensor.ndim > max_dims || !tensor.strides) return false;
    const bool aligned = tensor.address() % alignment_bytes == 0;
    reading.add(int64_t{tensor.device_type} << 32 | static_cast<uint32_t>(tensor.device_id));
    const int64_t type = int64_t{tensor.type_lanes} << 16 | tensor.type_code << 8 | tensor.type_bits;
    reading.add(type << 16 | tensor.ndim << 1 | aligned);
    int64_t last = 0;
    bool empty = false;
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      reading.add(tensor.shape[dim]);
      reading.add(tensor.strides[dim]);
      last += (tensor.shape[dim] - 1) * tensor.strides[dim];  // torch has no negative strides
      empty |= tensor.shape[dim] == 0;
    }
    reading.addresses[slot] = reinterpret_cast<void*>(tensor.address());
    reading.ends[slot] = empty ? 0 : tensor.address() + (last + 1) * (tensor.type_bits / 8);
    reading.device_type = tensor.device_type;
    reading.device_id = tensor.device_id;
    // A view of a freed storage has only its offset for an address. A GPU's memory lies far higher than most offsets.
    return empty || tensor.address() > (tensor.device_type == dlpack::device_cpu ? 0 : UINT32_MAX);
  }

  bool is_plain_tensor(nb::handle object) const {
    return object.type().is(tensor_type_) || object.type().is(parameter_type_);
  }

  bool view(nb::handle object, dlpack::Tensor& tensor) const {
    if (api_->view(object.ptr(), &tensor) == 0) return true;
    PyErr_Clear();
    return false;
  }

  static nb::object key_of(Reading& reading) {
    nb::object words = nb::bytes(reading.words, reading.word_count * sizeof(int64_t));
    if (reading.object_count == 1 && reading.objects[0].is_none()) return words;
    nb::object key = checked(PyTuple_New(1 + reading.object_count));
    PyTuple_SET_ITEM(key.ptr(), 0, words.release().ptr());
    for (size_t index = 0; index < reading.object_count; ++index)
      PyTuple_SET_ITEM(key.ptr(), 1 + index, reading.objects[index].release().ptr());
    return key;
  }

  // Backward mode, forward mode or the tracer: each would miss the launch.
  bool autograd_is_watching(const Reading& reading) const {
    if (reading.requires_grad && call(is_grad_enabled_).is(Py_True)) return true;
    PyObject* level = PyDict_GetItem(forward_ad_.ptr(), level_name_.ptr());
    return !level || nb::cast<long>(nb::handle(level)) >= 0 || !call(tracing_state_).is_none();
  }

  static bool out_may_overlap(const Reading& reading) {
    const auto start = [&](size_t slot) { return reinterpret_cast<uintptr_t>(reading.addresses[slot]); };
    for (size_t slot = 0; slot < out_slot; ++slot)
      if (start(slot) < reading.ends[out_slot] && start(out_slot) < reading.ends[slot]) return true;
    return false;
  }

  // A torch mode or a custom allocator may hand back something other than what the plan was made for.
  bool allocate(nb::handle allocator, nb::object& array, Reading& reading, size_t slot) const {
    array = call(allocator);
    dlpack::Tensor tensor;
    if (!is_plain_tensor(array) || !view(array, tensor)) return false;
    reading.addresses[slot] = reinterpret_cast<void*>(tensor.address());
    return tensor.device_type == reading.device_type && tensor.device_id == reading.device_id &&
           tensor.address() % alignment_bytes == 0;
  }

  nb::dict plans_, forward_ad_;
  nb::object sparse_type_, tensor_type_, parameter_type_;
  nb::object is_neg_, is_grad_enabled_, tracing_state_, bump_version_;
  const dlpack::ExchangeApi* api_ = nullptr;
  const nb::object sparse_fields_[3] = {interned("shape"), interned("dtype"), interned("transposed")};
  const nb::object data_name_ = interned("data"), requires_grad_name_ = interned("requires_grad"),
                   level_name_ = interned("_current_level");
};

const Bindings bindings([](nb::module_& module) {
  using namespace nb::literals;
  nb::class_<WarmPlan>(module, "WarmPlan")
      .def(nb::init<std::vector<nb::object>, const std::vector<std::pair<nb::object, std::vector<uint8_t>>>&>());
  const auto anything = nb::arg().none();
  nb::class_<WarmCalls>(module, "WarmCalls")
      .def(nb::init<nb::dict, nb::object>())
      .def_prop_ro("knows_torch", &WarmCalls::knows_torch)
      .def("meet_torch", &WarmCalls::meet_torch, "tensor_type"_a, "parameter_type"_a, "is_grad_enabled"_a,
           "tracing_state"_a, "forward_ad"_a, "bump_version"_a)
      .def("key", &WarmCalls::key, anything, anything, anything, anything, nb::arg())
      .def("run", &WarmCalls::run, anything, anything, anything, anything, nb::arg());
});

}  // namespace
}  // namespace kirigemm::python
