#include "core/memory.h"

namespace kirigemm {

Status allocate_memory(const Scope& scope, size_t bytes, bool managed, void*& address) {
  address = nullptr;
  if (bytes == 0) return {};
  const Driver& driver = scope.driver();
  const OutsideCapture outside(driver);
  void* allocated = nullptr;
  Status status =
      managed ? driver.allocate_managed(&allocated, bytes, abi::managed_global) : driver.allocate(&allocated, bytes);
  if (status.ok())
    address = allocated;
  else
    status.message += " for " + std::to_string(bytes) + " bytes on device " + std::to_string(scope.device().ordinal());
  return status;
}

Status free_memory(Device& device, void* address) {
  if (!address) return {};
  return release(device, [&](const Driver& driver) {
    KG_TRY(driver.device_synchronize());
    return driver.free(address);
  });
}

}  // namespace kirigemm
