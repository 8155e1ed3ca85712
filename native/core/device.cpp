#include "core/device.h"

#include <cstring>

namespace kirigemm {

Status Device::get(int64_t ordinal, Device*& device) {
  const Driver* driver = nullptr;
  KG_TRY(load_driver(driver));
  if (ordinal < 0 || ordinal >= driver->devices)
    return failure(Code::invalid_argument, "there is no device ", ordinal, ": the driver sees ", driver->devices,
                   ", numbered from 0");
  static Device* const devices = new Device[driver->devices];
  device = &devices[ordinal];
  if (device->described_.load(std::memory_order_acquire)) return {};

  std::lock_guard lock(device->mutex_);
  if (device->described_) return {};
  device->driver_ = driver;
  device->ordinal_ = static_cast<int>(ordinal);
  KG_TRY(device->describe());
  device->described_ = true;
  return {};
}

Status Device::current(Device*& device) {
  const Driver* driver = nullptr;
  KG_TRY(load_driver(driver));
  void* context = nullptr;
  if (driver->is_cuda()) KG_TRY(driver->context_current(&context));
  int ordinal = 0;
  if (context || !driver->is_cuda()) KG_TRY(driver->device_current(&ordinal));
  return get(ordinal, device);
}

Status Device::describe() {
  const Driver& driver = *driver_;
  KG_TRY(driver.device_get(&handle_, ordinal_));
  char name[256] = {};
  KG_TRY(driver.device_name(name, int{sizeof name - 1}, handle_));
  info_.name = name;
  KG_TRY(driver.device_memory(&info_.memory_bytes, handle_));

  auto read = [&](int attribute, auto& field) {
    int value = 0;
    Status status = driver.device_attribute(&value, attribute, handle_);
    field = value;
    return status;
  };
  const abi::Attributes& attributes = driver.is_cuda() ? cuda::attributes : hip::attributes;
  KG_TRY(read(attributes.major, info_.major));
  KG_TRY(read(attributes.minor, info_.minor));
  KG_TRY(read(attributes.sm_count, info_.sm_count));
  KG_TRY(read(attributes.l2_bytes, info_.l2_bytes));
  KG_TRY(read(attributes.smem_per_block, info_.smem_per_block_bytes));
  KG_TRY(read(attributes.max_threads, info_.max_threads));
  for (int axis = 0; axis < 3; ++axis) {
    KG_TRY(read(attributes.max_block_x + axis, info_.max_block[axis]));
    KG_TRY(read(attributes.max_grid_x + axis, info_.max_grid[axis]));
  }
  // No launch needs these, so a driver that lacks them still serves.
  static_cast<void>(read(attributes.clock_khz, info_.clock_khz));
  static_cast<void>(read(attributes.memory_clock_khz, info_.memory_clock_khz));
  static_cast<void>(read(attributes.memory_bus_bits, info_.memory_bus_bits));

  if (driver.is_cuda()) {
    info_.arch = "sm_" + std::to_string(10 * info_.major + info_.minor);
    info_.max_cluster = info_.major >= 9 ? 16 : 1;
    return {};
  }
  hip::DeviceProperties properties{};
  KG_TRY(driver.device_properties(&properties, ordinal_));
  info_.arch.assign(properties.arch, std::strcspn(properties.arch, ":"));  // features follow, as in gfx942:xnack-
  return {};
}

// The context is retained once and never released, so no other user's release can take our modules away.
Status Device::primary_context(void*& context) {
  context = context_.load(std::memory_order_acquire);
  if (context) return {};
  std::lock_guard lock(mutex_);
  context = context_;
  if (!context) KG_TRY(driver_->context_retain(&context, handle_));
  context_ = context;
  return {};
}

Status Device::make_current() {
  KG_TRY(check_not_forked());
  if (!driver_->is_cuda()) return driver_->device_set(ordinal_);
  void* context = nullptr;
  KG_TRY(primary_context(context));
  return driver_->context_set(context);
}

Status Scope::enter(Device& device, bool stay_if_none) {
  KG_TRY(check_not_forked());
  device_ = &device;
  const Driver& driver = device.driver();
  if (driver.is_cuda()) {
    void* wanted = nullptr;
    void* current = nullptr;
    KG_TRY(device.primary_context(wanted));
    KG_TRY(driver.context_current(&current));
    if (current == wanted) return {};
    if (!current && stay_if_none) return driver.context_set(wanted);
    KG_TRY(driver.context_push(wanted));
  } else {
    KG_TRY(driver.device_current(&previous_ordinal_));
    if (previous_ordinal_ == device.ordinal()) return {};
    KG_TRY(driver.device_set(device.ordinal()));
  }
  switched_ = true;
  return {};
}

Scope::~Scope() {
  if (!switched_) return;
  void* popped = nullptr;
  if (driver().is_cuda())
    driver().context_pop.address(&popped);
  else
    driver().device_set.address(previous_ordinal_);
}

}  // namespace kirigemm
