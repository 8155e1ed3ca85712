// Runs the staging kernel's own source on the CPU. Each thread of a CTA is a coroutine that yields at a barrier.
#include <ucontext.h>

#include <cstring>
#include <vector>

#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static

static struct {
  unsigned x;
} blockIdx, threadIdx;
static ucontext_t scheduler, *running;
static void __syncthreads() { swapcontext(running, &scheduler); }

#include STAGING_SOURCE

extern "C" void run(unsigned ctas, unsigned threads, Element* strided, Element* packed, const char* layout_bytes) {
  static Element *strided_argument, *packed_argument;
  static Layout layout;
  static unsigned finished;
  strided_argument = strided, packed_argument = packed;
  std::memcpy(&layout, layout_bytes, sizeof layout);

  constexpr size_t stack_bytes = 16384;
  static std::vector<char> stacks(1024 * stack_bytes);
  std::vector<ucontext_t> contexts(threads);
  for (blockIdx.x = 0; blockIdx.x < ctas; ++blockIdx.x) {
    for (unsigned thread = 0; thread < threads; ++thread) {
      getcontext(&contexts[thread]);
      contexts[thread].uc_stack = {&stacks[thread * stack_bytes], 0, stack_bytes};
      contexts[thread].uc_link = &scheduler;
      makecontext(&contexts[thread], [] { staging_copy(strided_argument, packed_argument, layout), ++finished; }, 0);
    }
    for (finished = 0; finished < threads;)
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
        swapcontext(&scheduler, running = &contexts[threadIdx.x]);
  }
}
