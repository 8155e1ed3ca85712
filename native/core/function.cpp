#include <algorithm>

#include "core/module.h"

namespace kirigemm {
namespace {

constexpr int64_t portable_cluster = 8;

int64_t volume(const Dim3& size) { return size[0] * size[1] * size[2]; }

std::string text(const Dim3& size) {
  return std::to_string(size[0]) + " x " + std::to_string(size[1]) + " x " + std::to_string(size[2]);
}

Status check_size(const char* what, const Dim3& size, const Dim3& limit) {
  for (int axis = 0; axis < 3; ++axis) {
    if (size[axis] < 1) return failure(Code::invalid_argument, "the ", what, " ", text(size), " has a size below 1");
    if (size[axis] > limit[axis])
      return failure(Code::unsupported, "the ", what, " ", text(size), " is beyond the device's limit of ",
                     text(limit));
  }
  return {};
}

// A shape in the driver's form. It points into itself, so it cannot be copied.
struct Config : cuda::LaunchConfig {
  Config(const LaunchShape& shape, void* on_stream) {
    std::copy_n(shape.grid.begin(), 3, grid);
    std::copy_n(shape.block.begin(), 3, block);
    smem_bytes = static_cast<unsigned>(shape.smem_bytes);
    stream = on_stream;
    attributes = storage;
    attribute_count = 0;
  }
  Config(const Config&) = delete;

  void add(int id, const Dim3& value = {1, 0, 0}) {
    cuda::LaunchAttribute& attribute = storage[attribute_count++] = {id, {}};
    std::copy_n(value.begin(), 3, attribute.value);
  }

  cuda::LaunchAttribute storage[3];
};

Status launch_as(const Driver& driver, const Config& config, void* kernel, void** parameters, void** extra) {
  const unsigned *grid = config.grid, *block = config.block;
  if (config.attribute_count == 0)
    return driver.launch(kernel, grid[0], grid[1], grid[2], block[0], block[1], block[2], config.smem_bytes,
                         config.stream, parameters, extra);
  if (driver.is_cuda()) return driver.launch_extended(&config, kernel, parameters, extra);
  if (extra) return failure(Code::unsupported, "HIP's cooperative launch takes no extra arguments");
  return driver.launch_cooperative(kernel, grid[0], grid[1], grid[2], block[0], block[1], block[2], config.smem_bytes,
                                   config.stream, parameters);
}

// Gives the one node that the next launch on a stream would follow in a graph, or null.
void* last_captured(const Driver& driver, void* stream) {
  int status = 0;
  void* const* nodes = nullptr;
  size_t count = 0;
  if (!stream || !driver.capture_info) return nullptr;
  const bool knows = driver.capture_info(stream, &status, nullptr, nullptr, &nodes, nullptr, &count).ok();
  return knows && status == cuda::capture_active && count == 1 ? nodes[0] : nullptr;
}

bool is_dependent(const Driver& driver, void* node) {
  void* earlier = nullptr;
  cuda::GraphEdge edge{};
  size_t count = 1;
  return driver.node_dependencies(node, &earlier, &edge, &count).ok() && edge.type == cuda::edge_dependent;
}

}  // namespace

Status Function::check(const LaunchShape& shape) const {
  const DeviceInfo& device = device_->info();
  KG_TRY(check_size("grid", shape.grid, device.max_grid));
  KG_TRY(check_size("block", shape.block, device.max_block));
  if (volume(shape.block) > info_.max_threads)
    return failure(Code::unsupported, "the block ", text(shape.block), " has more than the ", info_.max_threads,
                   " threads that ", name_, " can run with");
  // AMD's dispatch packet counts threads, not blocks, in 32 bits.
  if (!device_->driver().is_cuda())
    for (int axis = 0; axis < 3; ++axis)
      if (shape.grid[axis] * shape.block[axis] > UINT32_MAX)
        return failure(Code::unsupported, "the grid ", text(shape.grid), " of blocks ", text(shape.block),
                       " is beyond the device's limit of ", UINT32_MAX, " threads along an axis");

  if (shape.smem_bytes < 0)
    return failure(Code::invalid_argument, "the shared memory size is negative: ", shape.smem_bytes, " bytes");
  if (shape.smem_bytes > device.smem_per_block_bytes - info_.static_smem_bytes)
    return failure(Code::unsupported, name_, " asks for ", shape.smem_bytes, " bytes of dynamic and ",
                   info_.static_smem_bytes, " of static shared memory, beyond the device's limit of ",
                   device.smem_per_block_bytes, " bytes a block");

  if (shape.cluster == Dim3{1, 1, 1}) return {};
  if (device.max_cluster == 1) return failure(Code::unsupported, device.name, " (", device.arch, ") has no clusters");
  KG_TRY(check_size("cluster", shape.cluster, {device.max_cluster, device.max_cluster, device.max_cluster}));
  if (volume(shape.cluster) > device.max_cluster)
    return failure(Code::unsupported, "the cluster ", text(shape.cluster), " is beyond the device's limit of ",
                   device.max_cluster, " blocks");
  for (int axis = 0; axis < 3; ++axis)
    if (shape.grid[axis] % shape.cluster[axis] != 0)
      return failure(Code::invalid_argument, "the grid ", text(shape.grid), " is no multiple of the cluster ",
                     text(shape.cluster));
  return {};
}

// Grants only grow, so that one thread's small launch cannot take back what another's large one needs.
Status Function::opt_in(int attribute, int64_t wanted, std::atomic<int64_t>& granted) {
  if (wanted <= granted.load(std::memory_order_acquire)) return {};
  Scope scope;
  KG_TRY(scope.enter(*device_));
  std::lock_guard lock(mutex_);
  if (wanted <= granted) return {};
  KG_TRY(scope.driver().function_set_attribute(handle_, attribute, static_cast<int>(wanted)));
  granted = wanted;
  return {};
}

Status Function::prepare(const LaunchShape& shape) {
  KG_TRY(check(shape));
  if (!device_->driver().is_cuda()) return {};
  KG_TRY(opt_in(cuda::function_max_dynamic_smem, shape.smem_bytes, granted_smem_bytes_));
  return opt_in(cuda::function_large_clusters, volume(shape.cluster) > portable_cluster, granted_large_clusters_);
}

Status Function::launch(const Scope& scope, const LaunchShape& shape, void* stream, void** parameters,
                        void** extra) const {
  const Driver& driver = scope.driver();
  Config config(shape, stream);
  if (volume(shape.cluster) > 1) config.add(cuda::launch_cluster, shape.cluster);
  if (shape.cooperative) config.add(cuda::launch_cooperative);
  if (!shape.dependent || !driver.is_cuda() || device_->info().major < 9)
    return launch_as(driver, config, handle_, parameters, extra);

  // A dependent launch is slower than a plain one after a kernel that does not let it start early. A graph that is
  // being captured shows which kernel that is. One that does is ours, or most likely a dependent launch itself.
  thread_local void* own_node = nullptr;
  void* const node = last_captured(driver, stream);
  if (!node || node == own_node || is_dependent(driver, node)) config.add(cuda::launch_dependent);
  KG_TRY(launch_as(driver, config, handle_, parameters, extra));
  own_node = node ? last_captured(driver, stream) : nullptr;
  return {};
}

Status Function::active_clusters(const LaunchShape& shape, int& clusters) {
  KG_TRY(prepare(shape));
  Scope scope;
  KG_TRY(scope.enter(*device_));
  const OutsideCapture outside(scope.driver());
  Config config(shape, nullptr);
  config.add(cuda::launch_cluster, shape.cluster);
  clusters = 0;
  Status status = scope.driver().active_clusters(&clusters, handle_, &config);
  return status.driver_code == cuda::error_invalid_cluster_size ? Status{} : status;
}

Status Function::parameter_bytes(std::optional<std::vector<size_t>>& sizes) const {
  sizes.reset();
  const auto& query = device_->driver().function_parameter;
  if (!query) return {};
  Scope scope;
  KG_TRY(scope.enter(*device_));
  // The driver has no count to give: it refuses the first index past the end.
  for (sizes.emplace();;) {
    size_t offset = 0, bytes = 0;
    Status status = query(handle_, sizes->size(), &offset, &bytes);
    if (!status.ok()) return status.driver_code == abi::error_invalid_value ? Status{} : status;
    sizes->push_back(bytes);
  }
}

}  // namespace kirigemm
