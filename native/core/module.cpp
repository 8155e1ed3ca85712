#include "core/module.h"

#include "core/image.h"

namespace kirigemm {

Status Module::load(Device& device, std::string_view image, std::shared_ptr<Module>& module, int optimization_level) {
  const Driver& driver = device.driver();
  KG_TRY(check_image(image, driver.vendor));
  if (optimization_level < 0 || optimization_level > 4)
    return failure(Code::invalid_argument, "the optimization level must be 0 to 4, not ", optimization_level);
  auto loaded = std::make_shared<Module>();
  loaded->device_ = &device;
  loaded->image_ = image;  // which also aligns it, and gives PTX the NUL that the driver looks for

  Scope scope;
  KG_TRY(scope.enter(device));
  const OutsideCapture outside(driver);
  char log[4096] = {};
  int options[] = {cuda::jit_error_log, cuda::jit_error_log_bytes, cuda::jit_optimization_level};
  void* values[] = {log, reinterpret_cast<void*>(sizeof log - 1),
                    reinterpret_cast<void*>(intptr_t{optimization_level})};
  Status status =
      driver.module_load(&loaded->handle_, loaded->image_.c_str(), driver.is_cuda() ? 3u : 0u, options, values);
  if (status.ok())
    module = std::move(loaded);
  else
    status.message += " on " + device.info().arch + (log[0] ? ":\n" : "") + log;
  return status;
}

Status Module::function(std::string_view name, Function*& function) {
  KG_TRY(check_not_forked());
  std::lock_guard lock(mutex_);
  if (!handle_) return failure(Code::invalid_argument, "the module has been unloaded");
  if (auto known = functions_.find(name); known != functions_.end()) {
    function = known->second.get();
    return {};
  }
  if (name.find('\0') != std::string_view::npos)
    return failure(Code::invalid_argument, "the kernel's name holds a NUL");

  Scope scope;
  KG_TRY(scope.enter(*device_));
  const Driver& driver = scope.driver();
  const OutsideCapture outside(driver);
  auto found = std::make_unique<Function>();
  found->device_ = device_;
  found->name_ = name;
  Status status = driver.module_function(&found->handle_, handle_, found->name_.c_str());
  if (status.driver_code == abi::error_not_found) {
    status.code = Code::invalid_argument;
    status.message = "the module has no kernel named '" + found->name_ + "': " + status.message;
  }
  KG_TRY(status);
  FunctionInfo& info = found->info_;
  KG_TRY(driver.function_attribute(&info.max_threads, abi::function_max_threads, found->handle_));
  KG_TRY(driver.function_attribute(&info.static_smem_bytes, abi::function_static_smem, found->handle_));
  function = found.get();
  functions_.emplace(name, std::move(found));
  return {};
}

Status Module::unload() {
  return release(*device_, [&](const Driver& driver) {
    std::lock_guard lock(mutex_);
    if (!handle_) return Status{};
    KG_TRY(driver.device_synchronize());
    return driver.module_unload(std::exchange(handle_, nullptr));
  });
}

}  // namespace kirigemm
