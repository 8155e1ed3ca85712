// The two drivers' constants and structures that the core uses are declared here so that the build needs neither
// toolkit. tests/native/abi_*.cpp hold them against the vendors' headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kirigemm {

// Numbers on which the vendors agree.
namespace abi {
constexpr int error_invalid_value = 1;
constexpr int error_not_initialized = 3;
constexpr int error_deinitialized = 4;
constexpr int error_no_device = 100;
constexpr int error_not_found = 500;
constexpr int function_max_threads = 0;
constexpr int function_static_smem = 1;
constexpr int capture_relaxed = 2;
constexpr unsigned stream_blocking = 0;
constexpr unsigned event_without_timing = 2;
constexpr unsigned managed_global = 1;
constexpr unsigned host_register_portable = 1;

// Each vendor's numbers for the device attributes. Those for y and z follow the one for x.
struct Attributes {
  int max_threads, max_block_x, max_grid_x, smem_per_block, sm_count, l2_bytes, major, minor;
  int clock_khz, memory_clock_khz, memory_bus_bits;
};
}  // namespace abi

namespace cuda {
constexpr abi::Attributes attributes{1, 2, 5, 97, 16, 38, 75, 76, 13, 36, 37};
constexpr int error_invalid_cluster_size = 912;
constexpr int function_max_dynamic_smem = 8;
constexpr int function_large_clusters = 14;
constexpr int jit_error_log = 5;
constexpr int jit_error_log_bytes = 6;
constexpr int jit_optimization_level = 7;
constexpr int launch_cooperative = 2;
constexpr int launch_cluster = 4;
constexpr int launch_dependent = 6;
constexpr int capture_active = 1;
constexpr int edge_dependent = 1;

struct GraphEdge {
  unsigned char from_port, to_port, type, reserved[5];
};

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], smem_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};
}  // namespace cuda

namespace hip {
constexpr abi::Attributes attributes{56, 26, 29, 74, 63, 19, 23, 61, 5, 60, 59};
constexpr int copy_inferred = 4;

// The layout that the symbol hipGetDeviceProperties keeps in every release; later layouts have other symbols.
struct alignas(8) DeviceProperties {
  char before[396];
  char arch[256];
  char after[140];
};
}  // namespace hip

}  // namespace kirigemm
