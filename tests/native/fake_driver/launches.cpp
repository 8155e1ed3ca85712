// These calls deal with modules, launches and tensor maps.
#include <cstdio>
#include <cstring>

#include "fake.h"

namespace {

struct Attribute {
  int id;
  alignas(8) unsigned value[16];
};

struct Config {
  unsigned grid[3], block[3], smem_bytes;
  void* stream;
  const Attribute* attributes;
  unsigned attribute_count;

  const unsigned* attribute(int id) const {
    for (unsigned index = 0; index < attribute_count; ++index)
      if (attributes[index].id == id) return attributes[index].value;
    return nullptr;
  }
  bool flag(int id) const { return attribute(id) && *attribute(id); }
};

constexpr int cooperative = 2, cluster_dimension = 4, dependent = 6;

// A captured graph is a chain of nodes. Each says whether it is a dependent launch.
std::deque<bool> nodes;
void* last_node = nullptr;

uint64_t volume(const unsigned* size) { return uint64_t{size[0]} * size[1] * size[2]; }

int on_kernel(const char* symbol, void* handle, const std::function<int(Record&, Kernel&)>& body) {
  return serve(symbol, Needs::context, [&](Record& record) -> int {
    if (!handle) return invalid_handle;
    if (!state().kernels.count(handle)) violation(std::string(symbol) + " was given a kernel that is not loaded");
    Kernel& kernel = *static_cast<Kernel*>(handle);
    record.text("kernel", kernel.name);
    return kernel.device == current_device() ? body(record, kernel) : invalid_handle;
  });
}

Error check(const Config& config, const Kernel& kernel) {
  if (volume(config.grid) == 0 || volume(config.block) == 0 || volume(config.block) > 1024) return invalid_value;
  if (config.grid[0] > INT32_MAX) return invalid_value;
  if (!hip && (config.grid[1] > 65535 || config.grid[2] > 65535 || config.block[2] > 64)) return invalid_value;
  if (config.smem_bytes > static_cast<unsigned>(kernel.dynamic_smem_limit)) return invalid_value;
  const unsigned* cluster = config.attribute(cluster_dimension);
  if (card().major < 9 && (cluster || config.flag(dependent))) return not_supported;
  if (!cluster) return success;
  if (volume(cluster) == 0 || volume(cluster) > (kernel.large_clusters ? 16 : 8)) return invalid_cluster_size;
  for (int axis = 0; axis < 3; ++axis)
    if (config.grid[axis] % cluster[axis] != 0) return invalid_cluster_size;
  return success;
}

std::string quoted_hex(const void* data, size_t bytes) {
  std::string text = "\"";
  for (size_t index = 0; index < bytes; ++index)
    for (int shift : {4, 0}) text += "0123456789abcdef"[static_cast<const unsigned char*>(data)[index] >> shift & 15];
  return text + '"';
}

int launch(const char* symbol, const Config& config, void* handle, void** parameters, void** extra) {
  return on_kernel(symbol, handle, [&](Record& record, Kernel& kernel) {
    const unsigned alone[] = {1, 1, 1}, *cluster = config.attribute(cluster_dimension);
    record.numbers("grid", config.grid, 3);
    record.numbers("block", config.block, 3);
    record.numbers("cluster", cluster ? cluster : alone, 3);
    record.number("smem_bytes", config.smem_bytes);
    record.number("dependent", config.flag(dependent));
    record.number("cooperative", config.flag(cooperative));
    record.address("stream", config.stream);
    record.address("extra", extra);
    if (Error error = check(config, kernel)) return error;
    if ((parameters && extra) || (!parameters && !extra && !kernel.parameter_bytes.empty())) return invalid_value;
    const auto stream = find_stream(config.stream);
    if (!stream) return invalid_handle;

    std::vector<std::string> values;
    if (parameters)
      for (size_t bytes : kernel.parameter_bytes) values.push_back(quoted_hex(parameters[values.size()], bytes));
    record.list("parameters", values);
    if (state().capturing) return last_node = &nodes.emplace_back(config.flag(dependent)), success;
    const uint64_t threads = volume(config.grid) * volume(config.block);
    enqueue(*stream,
            [handle, work = parameters ? host_version(kernel.name, parameters, threads, config.smem_bytes) : nullptr] {
              if (!state().kernels.count(handle)) violation("a module was unloaded with a launch still queued");
              if (work) work();
            });
    return success;
  });
}

}  // namespace

API(cuModuleLoadDataEx, hipModuleLoadDataEx)(void** handle, const char* image, unsigned count, int* options,
                                             void** values) {
  return serve(__func__, Needs::context, [&](Record& record) {
    if (capture_forbids()) return capture_unsupported;
    if (!image) return invalid_value;
    std::map<int, void*> given;
    for (unsigned index = 0; index < count; ++index) given[options[index]] = values[index];
    record.address("optimization_level", given[7]);
    auto module = std::make_shared<Module>(Module{current_device(), {}});
    if (Error error = read_image(image, *module)) {
      if (given[5])
        std::snprintf(static_cast<char*>(given[5]), reinterpret_cast<size_t>(given[6]), "ptxas fatal: syntax");
      return error;
    }
    for (auto& [name, kernel] : module->kernels) {
      kernel.name = name;
      kernel.device = module->device;
      kernel.dynamic_smem_limit = (hip ? card().smem_bytes : 48 << 10) - kernel.static_smem_bytes;
      state().kernels.insert(&kernel);
    }
    state().modules[*handle = module.get()] = module;
    return success;
  });
}

API(cuModuleUnload, hipModuleUnload)(void* handle) {
  return serve(__func__, Needs::context, [&](Record&) {
    const auto module = state().modules.find(handle);
    if (module == state().modules.end() || module->second->device != current_device()) return invalid_handle;
    for (auto& [name, kernel] : module->second->kernels) state().kernels.erase(&kernel);
    return state().modules.erase(module), success;
  });
}

API(cuModuleGetFunction, hipModuleGetFunction)(void** kernel, void* handle, const char* name) {
  return serve(__func__, Needs::context, [&](Record&) {
    const auto module = state().modules.find(handle);
    if (module == state().modules.end() || module->second->device != current_device()) return invalid_handle;
    if (!module->second->kernels.count(name)) return not_found;
    return *kernel = &module->second->kernels[name], success;
  });
}

API(cuFuncGetAttribute, hipFuncGetAttribute)(int* value, int attribute, void* handle) {
  return on_kernel(__func__, handle, [&](Record&, Kernel& kernel) {
    const std::map<int, int> values{{0, 1024}, {1, kernel.static_smem_bytes}, {3, 0}, {4, 32}};
    return values.count(attribute) ? (*value = values.at(attribute), success) : invalid_value;
  });
}

API(cuLaunchKernel, hipModuleLaunchKernel)(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                           unsigned block_x, unsigned block_y, unsigned block_z, unsigned smem_bytes,
                                           void* stream, void** parameters, void** extra) {
  const Config config{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, smem_bytes, stream, nullptr, 0};
  return launch(__func__, config, kernel, parameters, extra);
}

#ifdef FAKE_HIP

EXPORT int hipModuleLaunchCooperativeKernel(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                            unsigned block_x, unsigned block_y, unsigned block_z, unsigned smem_bytes,
                                            void* stream, void** parameters) {
  const Attribute together{cooperative, {1}};
  const Config config{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, smem_bytes, stream, &together, 1};
  return launch(__func__, config, kernel, parameters, nullptr);
}

#else

EXPORT int cuLaunchKernelEx(const Config* config, void* kernel, void** parameters, void** extra) {
  return launch(__func__, *config, kernel, parameters, extra);
}

EXPORT int cuFuncSetAttribute(void* handle, int attribute, int value) {
  return on_kernel(__func__, handle, [&](Record& record, Kernel& kernel) {
    record.number("attribute", attribute);
    record.number("value", value);
    if (attribute == 14) return kernel.large_clusters = value, success;
    if (attribute != 8 || value < 0 || value + kernel.static_smem_bytes > card().smem_bytes) return invalid_value;
    return kernel.dynamic_smem_limit = value, success;
  });
}

// For tests: another library launches a kernel during a capture.
EXPORT void fakeCaptureKernel(int is_dependent) { last_node = &nodes.emplace_back(is_dependent); }

EXPORT int cuStreamGetCaptureInfo_v3(void*, int* status, void*, void*, void*** last, void*, size_t* count) {
  return *status = state().capturing, *last = &last_node, *count = last_node != nullptr, success;
}

EXPORT int cuGraphNodeGetDependencies_v2(const bool* node, void**, unsigned char* edge, size_t*) {
  return edge[2] = *node, success;
}

EXPORT int cuFuncGetParamInfo(void* handle, size_t index, size_t*, size_t* bytes) {
  return on_kernel(__func__, handle, [&](Record&, Kernel& kernel) {
    return index < kernel.parameter_bytes.size() ? (*bytes = kernel.parameter_bytes[index], success) : invalid_value;
  });
}

// A cluster lies within one group of SMs. These groups give the 132, 132, 120 and 120 SMs that clusters of 1, 2, 4 and
// 8 can use on an H200.
EXPORT int cuOccupancyMaxActiveClusters(int* clusters, void* handle, const Config* config) {
  return on_kernel(__func__, handle, [&](Record&, Kernel& kernel) {
    if (Error error = check(*config, kernel)) return error;
    if (!config->attribute(cluster_dimension)) return invalid_cluster_size;
    const int blocks_per_sm = std::min<int>(8, (card().smem_bytes + 1024) / (config->smem_bytes + 1024));
    *clusters = 0;
    for (int sms : {18, 18, 18, 18, 18, 18, 16, 8})
      *clusters += sms * blocks_per_sm / volume(config->attribute(cluster_dimension));
    return success;
  });
}

// The descriptor that it writes begins with the address, then the sizes.
EXPORT int cuTensorMapEncodeTiled(char* map, unsigned type, uint32_t rank, void* address, const uint64_t* sizes,
                                  const uint64_t* strides, const uint32_t* box, const uint32_t* steps,
                                  unsigned interleave, unsigned swizzle, unsigned promotion, unsigned fill) {
  return serve(__func__, Needs::context, [&](Record& record) {
    if (card().major < 9) return not_supported;
    if (rank < (interleave ? 3 : 1) || rank > 5 || !sizes || !strides || !box || !steps) return invalid_value;
    if (type > 12 || interleave > 2 || swizzle > 3 || promotion > 3 || fill > (type >= 6)) return invalid_value;
    const unsigned element_bytes = "1244882482444"[type] - '0', span = swizzle ? 16 << swizzle : 0;
    record.address("address", address);
    record.number("data_type", type);
    record.number("element_bytes", element_bytes);
    record.numbers("sizes", sizes, rank);
    record.numbers("strides_bytes", strides, rank - 1);
    record.numbers("box", box, rank);
    record.number("swizzle_bytes", span);
    record.number("l2_promotion_bytes", promotion ? 32 << promotion : 0);

    const uint64_t alignment = interleave == 2 ? 32 : 16;
    if (reinterpret_cast<uintptr_t>(map) % 64 != 0 || (interleave == 2 && swizzle != 1)) return invalid_value;
    if (!address || reinterpret_cast<uintptr_t>(address) % alignment != 0) return invalid_value;
    for (uint32_t axis = 0; axis < rank; ++axis) {
      if (sizes[axis] == 0 || sizes[axis] > uint64_t{1} << 32) return invalid_value;
      if (box[axis] == 0 || box[axis] > 256 || steps[axis] == 0 || steps[axis] > 8) return invalid_value;
      if (axis > 0 && (strides[axis - 1] % alignment != 0 || strides[axis - 1] >> 40 != 0)) return invalid_value;
    }
    const unsigned row_bytes = box[0] * element_bytes;
    if (!interleave && (row_bytes % 16 != 0 || (span && row_bytes > span))) return invalid_value;
    std::memset(map, 0, 128);
    std::memcpy(map, &address, sizeof address);
    std::memcpy(map + sizeof address, sizes, rank * sizeof *sizes);
    if (card().major >= 10) map[10] |= 0x20;  // bit 85
    return success;
  });
}

#endif
