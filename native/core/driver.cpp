#include "core/driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include <cstdlib>
#include <memory>
#include <string_view>
#include <vector>

namespace kirigemm {

std::atomic<bool> detail::forked{false};

namespace {

std::atomic<bool> started{false};
std::atomic<bool> exit_began{false};

struct Library {
  Vendor vendor;
  const char* backend;
  const char* title;
  const char* variable;
  std::vector<const char*> names;
};

std::vector<Library> libraries() {
  return {
      {Vendor::cuda, "cuda", "The NVIDIA driver (libcuda.so.1)", "KIRIGEMM_CUDA_LIBRARY", {"libcuda.so.1"}},
      {Vendor::hip,
       "hip",
       "AMD's HIP runtime (libamdhip64.so)",
       "KIRIGEMM_HIP_LIBRARY",
       {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "/opt/rocm/lib/libamdhip64.so", "libamdhip64.so"}},
  };
}

const char* setting(const char* variable) {
  const char* value = std::getenv(variable);
  return value && *value ? value : nullptr;
}

void* open_library(const Library& library) {
  if (const char* path = setting(library.variable)) return dlopen(path, RTLD_NOW);
  // A copy that the process already uses comes first, since two copies would not know each other's memory.
  for (int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW})
    for (const char* name : library.names)
      if (void* handle = dlopen(name, flags)) return handle;
  return nullptr;
}

// Returns the name of a required symbol that the library lacks, or null.
const char* resolve(void* handle, Driver& driver) {
  const char* missing = nullptr;
  auto find = [&](auto& call, Vendor vendor, const char* symbol, bool required) {
    if (vendor != driver.vendor) return;
    call = {reinterpret_cast<decltype(call.address)>(dlsym(handle, symbol)), symbol, &driver};
    if (required && !call && !missing) missing = symbol;
  };
#define KG_BOTH(member, cuda_symbol, hip_symbol, ...) \
  find(driver.member, driver.vendor, driver.is_cuda() ? #cuda_symbol : #hip_symbol, true);
#define KG_CUDA(member, symbol, required, ...) find(driver.member, Vendor::cuda, #symbol, required);
#define KG_HIP(member, symbol, required, ...) find(driver.member, Vendor::hip, #symbol, required);
#include "core/calls.inc"
  if (!driver.is_cuda())
    driver.hip_error_name = reinterpret_cast<decltype(driver.hip_error_name)>(dlsym(handle, "hipGetErrorName"));
  return missing;
}

Status count_devices(Driver& driver) {
  // Without a device, some releases of HIP give the true reason only from the count, while CUDA must start first.
  if (driver.is_cuda()) KG_TRY(driver.init(0));
  KG_TRY(driver.device_count(&driver.devices));
  return driver.is_cuda() || driver.devices == 0 ? Status{} : driver.init(0);
}

Status start(const Library& library, Driver& driver) {
  void* handle = open_library(library);
  if (!handle) return failure(Code::unavailable, library.title, " could not be loaded: ", dlerror(), ".");
  driver.vendor = library.vendor;
  if (const char* missing = resolve(handle, driver))
    return failure(Code::unavailable, library.title, " is too old: it lacks ", missing, ".");
  const Status status = count_devices(driver);
  if (status.ok() ? driver.devices == 0 : status.driver_code == abi::error_no_device)
    return failure(Code::unavailable, library.title, " reports no device.");
  if (status.ok()) return {};
  const bool maybe_forked = status.driver_code == abi::error_not_initialized;
  return failure(Code::unavailable, library.title, " did not start: ", status.message, ".",
                 maybe_forked ? " This happens in a process forked from one that had used the GPU." : "");
}

Status choose(std::unique_ptr<Driver>& chosen) {
  const char* wanted = setting("KIRIGEMM_BACKEND");
  std::string reasons;
  for (const Library& library : libraries()) {
    if (wanted && std::string_view(wanted) != library.backend) continue;
    chosen = std::make_unique<Driver>();
    const Status status = start(library, *chosen);
    if (status.ok()) return {};
    reasons += " " + status.message;
  }
  if (reasons.empty())
    return failure(Code::invalid_argument, "KIRIGEMM_BACKEND must be cuda or hip, not '", wanted, "'");
  return failure(Code::unavailable, "No GPU is available.", reasons);
}

struct Loaded {
  std::unique_ptr<Driver> driver;
  Status status;

  Loaded() {
    pthread_atfork(nullptr, nullptr, [] { detail::forked = started.load(); });
    started = true;
    status = choose(driver);
    started = status.ok();
    // Registered after the driver's own handlers, so that it runs before them.
    std::atexit([] { exit_began = true; });
  }
};

}  // namespace

Status driver_failure(const Driver& driver, const char* symbol, int code) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (driver.cuda_error_name) driver.cuda_error_name.address(code, &name);
  if (driver.cuda_error_text) driver.cuda_error_text.address(code, &text);
  if (driver.hip_error_name) name = driver.hip_error_name(code);
  Status status = failure(Code::driver, symbol, " failed with ", name ? name : "an unknown error", " (", code,
                          text ? ": " : "", text ? text : "", ")");
  status.driver_code = code;
  return status;
}

Status load_driver(const Driver*& driver) {
  KG_TRY(check_not_forked());
  static const Loaded& loaded = *new Loaded;  // never destroyed: calls still arrive from global destructors
  if (!loaded.status.ok()) return loaded.status;
  driver = loaded.driver.get();
  return {};
}

Status detail::forked_failure() {
  return failure(Code::unavailable,
                 "This process was forked after its parent had started the GPU driver, which does not survive a fork. "
                 "Fork before the first use of the GPU, or start the process with 'spawn'.");
}

bool exiting() { return exit_began; }

}  // namespace kirigemm
