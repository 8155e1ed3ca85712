// Uses libmgpu from many threads at once, for the sanitizers. Usage: stress IMAGE. It exits with 0 if all is right.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

#include "mgpu/mgpu.h"

namespace stress {

#define EXPECT(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::abort()

void* last_module = nullptr;
void* last_memory = nullptr;

void work(const std::string& image, void* shared_module, int thread) {
  if (thread % 4 != 0) mgpuSetDefaultDevice(thread % 2);
  for (int round = 0; round < 40; ++round) {
    const std::string own_image = image + std::string(round % 24, ' ');
    void* module = mgpuModuleLoad(own_image.data(), own_image.size());
    void *stream = mgpuStreamCreate(), *other = mgpuStreamCreate(), *event = mgpuEventCreate();
    int count = 64;
    float scale = 2, shift = static_cast<float>(thread);
    std::vector<float> host(count, 1);
    const size_t bytes = count * sizeof(float);
    void* x = mgpuMemAlloc(bytes, stream, round % 2);
    void* parameters[] = {&x, &scale, &shift, &count};

    mgpuMemHostRegister(host.data(), bytes);
    mgpuMemcpy(x, host.data(), bytes, stream);
    for (void* from : {module, shared_module})
      mgpuLaunchKernel(mgpuModuleGetFunction(from, "scale_and_shift"), 1, 1, 1, count, 1, 1, 1500 * round + thread,
                       stream, parameters, nullptr, 4);
    mgpuModuleUnload(module);
    mgpuEventRecord(event, stream);
    mgpuStreamWaitEvent(other, event);
    mgpuEventDestroy(event);
    mgpuMemcpy(host.data(), x, bytes, other);
    mgpuStreamSynchronize(other);
    EXPECT(mgpuMemFree(x, other) == 0);
    mgpuMemHostUnregister(host.data());
    mgpuStreamDestroy(other);  // the first stream leaks, as MLIR's do
    EXPECT(host.front() == 4 + 3 * shift && host.back() == host.front());
    EXPECT(!mgpuTakeError());
  }
  const int64_t descriptor[] = {4096, 4096, 4 * thread, 64, 1}, box = 16;
  EXPECT(mgpuTensorMapEncodeTiledMemref(1, descriptor, 7, 0, 0, 0, 0, &box) || mgpuTakeError());
}

// Every truncation of the image is copied to a buffer of just that size, where a read past the end is caught.
void load_truncations(const std::string& image) {
  for (size_t bytes = 1; bytes < image.size(); bytes += 1 + bytes / 8) {
    const std::vector<char> part(image.begin(), image.begin() + bytes);
    if (void* module = mgpuModuleLoad(part.data(), bytes)) mgpuModuleUnload(module);
  }
  EXPECT(mgpuTakeError());
}

[[gnu::destructor]] void after_the_driver() {
  mgpuSetExitOnError(1);
  mgpuMemFree(last_memory, nullptr);
  mgpuModuleUnload(last_module);
}

}  // namespace stress

int main(int, char** arguments) {
  std::ifstream file(arguments[1], std::ios::binary);
  const std::string image{std::istreambuf_iterator<char>(file), {}};
  mgpuSetExitOnError(0);
  std::thread early([] { mgpuStreamDestroy(mgpuStreamCreate()); });  // races to load the driver
  stress::last_module = mgpuModuleLoad(image.data(), image.size());
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 8; ++thread) threads.emplace_back(stress::work, image, stress::last_module, thread);
  early.join();
  for (std::thread& thread : threads) thread.join();
  stress::load_truncations(image);
  stress::last_memory = mgpuMemAlloc(16, nullptr, 0);
}
