// Reads a DLPack capsule without consuming it, so that the capsule goes on owning the memory.
#include "python/dlpack.h"

#include "python/bindings.h"

namespace kirigemm::python {
namespace {

nb::tuple as_tuple(const int64_t* values, int32_t count) {
  nb::list list;
  for (int32_t index = 0; index < count; ++index) list.append(values[index]);
  return nb::tuple(list);
}

nb::tuple read_dlpack(nb::handle capsule) {
  const dlpack::Tensor* tensor = nullptr;
  bool writable = true;
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) {
    const auto* held = static_cast<dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (held->major != dlpack::major_version)
      raise(failure(Code::unsupported, "DLPack version ", held->major, " is not supported; version 1 is"));
    tensor = &held->tensor;
    writable = !(held->flags & dlpack::flag_read_only);
  } else if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    tensor = static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  } else {
    raise(failure(Code::invalid_argument, "__dlpack__ did not return an unused DLPack capsule"));
  }
  const nb::object strides = tensor->strides ? nb::object(as_tuple(tensor->strides, tensor->ndim)) : nb::none();
  const nb::tuple type = nb::make_tuple(int{tensor->type_code}, int{tensor->type_bits}, int{tensor->type_lanes});
  return nb::make_tuple(tensor->address(), as_tuple(tensor->shape, tensor->ndim), strides, type, writable);
}

const Bindings bindings([](nb::module_& module) { module.def("read_dlpack", read_dlpack, nb::arg().none()); });

}  // namespace
}  // namespace kirigemm::python
