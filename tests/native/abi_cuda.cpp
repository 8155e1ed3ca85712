// Compiles only if the core's declarations agree with cuda.h.
#include <cuda.h>

#include "abi_check.h"

#define KG_BOTH(member, symbol, hip_symbol, ...) MATCHES(symbol, __VA_ARGS__)
#define KG_CUDA(member, symbol, required, ...) MATCHES(symbol, __VA_ARGS__)
#define KG_HIP(...)
#include "core/calls.inc"

static_assert(!Prototype<int(void**, unsigned)>::matches(&cuMemAlloc), "the check can fail");

SAME(abi::error_invalid_value, CUDA_ERROR_INVALID_VALUE)
SAME(abi::error_not_initialized, CUDA_ERROR_NOT_INITIALIZED)
SAME(abi::error_deinitialized, CUDA_ERROR_DEINITIALIZED)
SAME(abi::error_no_device, CUDA_ERROR_NO_DEVICE)
SAME(abi::error_not_found, CUDA_ERROR_NOT_FOUND)
SAME(abi::function_max_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
SAME(abi::function_static_smem, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
SAME(abi::stream_blocking, CU_STREAM_DEFAULT)
SAME(abi::event_without_timing, CU_EVENT_DISABLE_TIMING)
SAME(abi::managed_global, CU_MEM_ATTACH_GLOBAL)
SAME(abi::host_register_portable, CU_MEMHOSTREGISTER_PORTABLE)

SAME(cuda::attributes.max_threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
SAME(cuda::attributes.max_block_x + 2, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z)
SAME(cuda::attributes.max_grid_x + 2, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)
SAME(cuda::attributes.smem_per_block, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
SAME(cuda::attributes.sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
SAME(cuda::attributes.l2_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
SAME(cuda::attributes.major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
SAME(cuda::attributes.minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
SAME(cuda::attributes.clock_khz, CU_DEVICE_ATTRIBUTE_CLOCK_RATE)
SAME(cuda::attributes.memory_clock_khz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)
SAME(cuda::attributes.memory_bus_bits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)
SAME(cuda::error_invalid_cluster_size, CUDA_ERROR_INVALID_CLUSTER_SIZE)
SAME(cuda::function_max_dynamic_smem, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
SAME(cuda::function_large_clusters, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
SAME(cuda::jit_error_log, CU_JIT_ERROR_LOG_BUFFER)
SAME(cuda::jit_error_log_bytes, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
SAME(cuda::jit_optimization_level, CU_JIT_OPTIMIZATION_LEVEL)
SAME(abi::capture_relaxed, CU_STREAM_CAPTURE_MODE_RELAXED)
SAME(cuda::launch_cooperative, CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
SAME(cuda::launch_cluster, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
SAME(cuda::launch_dependent, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
SAME(cuda::capture_active, CU_STREAM_CAPTURE_STATUS_ACTIVE)
SAME(cuda::edge_dependent, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)

SAME(offsetof(cuda::GraphEdge, type), offsetof(CUgraphEdgeData, type))
SAME(sizeof(cuda::LaunchAttribute), sizeof(CUlaunchAttribute))
SAME(offsetof(cuda::LaunchAttribute, value), offsetof(CUlaunchAttribute, value))
SAME(offsetof(cuda::LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX))
SAME(offsetof(cuda::LaunchConfig, smem_bytes), offsetof(CUlaunchConfig, sharedMemBytes))
SAME(offsetof(cuda::LaunchConfig, stream), offsetof(CUlaunchConfig, hStream))
SAME(offsetof(cuda::LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs))
SAME(offsetof(cuda::LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs))
