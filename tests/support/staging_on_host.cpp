// Runs the staging kernel's own source on the CPU. Each thread of a CTA is a coroutine that yields at a barrier.
#include <ucontext.h>

#include <cstring>
#include <vector>

#define __device__
#define __global__
#define __forceinline__
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

static struct {
  unsigned x;
} gridDim, blockIdx, threadIdx;
static ucontext_t scheduler, *running;
static void __syncthreads() { swapcontext(running, &scheduler); }
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
static void __stwb(uint4* to, uint4 value) { *to = value; }
static unsigned __funnelshift_r(unsigned low, unsigned high, unsigned bits) {
  return (low | static_cast<unsigned long long>(high) << 32) >> bits;
}

#include STAGING_SOURCE

extern "C" void run(unsigned ctas, unsigned threads, Element* const* addresses, const char* copies_bytes) {
  static Element* const* at;
  static Copies copies;
  static unsigned finished;
  at = addresses, gridDim.x = ctas;
  std::memcpy(&copies, copies_bytes, sizeof copies);

  constexpr size_t stack_bytes = 16384;
  static std::vector<char> stacks(1024 * stack_bytes);
  std::vector<ucontext_t> contexts(threads);
  for (blockIdx.x = 0; blockIdx.x < ctas; ++blockIdx.x) {
    for (unsigned thread = 0; thread < threads; ++thread) {
      getcontext(&contexts[thread]);
      contexts[thread].uc_stack = {&stacks[thread * stack_bytes], 0, stack_bytes};
      contexts[thread].uc_link = &scheduler;
      makecontext(&contexts[thread], [] { ENTRY(at[0], at[1], at[2], at[3], copies), ++finished; }, 0);
    }
    // Every thread passes as many barriers as the others, so all finish in the same round.
    for (finished = 0; finished < threads;)
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
        swapcontext(&scheduler, running = &contexts[threadIdx.x]);
  }
}
