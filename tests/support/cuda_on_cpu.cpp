// Stands in for csrc/cuda/launch.cu: runs the same kernels with one thread for each CUDA thread, and
// one block after another. The sanitizers then see their overruns and missing barriers.
#include <pthread.h>

#include <bit>
#include <cstdint>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static

namespace {

struct Index {
  unsigned x;
};
thread_local Index threadIdx, blockIdx;
pthread_barrier_t block_barrier, warp_barriers[32];

void __syncthreads() { pthread_barrier_wait(&block_barrier); }

float __shfl_xor_sync(unsigned, float value, int distance) {
  static float exchange[2][1024];  // two, so that one barrier a shuffle is enough
  thread_local int turn = 0;
  turn ^= 1;
  exchange[turn][threadIdx.x] = value;
  pthread_barrier_wait(&warp_barriers[threadIdx.x / 32]);
  return exchange[turn][threadIdx.x ^ distance];
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

std::uint32_t __float_as_uint(float value) { return std::bit_cast<std::uint32_t>(value); }
float __uint_as_float(std::uint32_t bits) { return std::bit_cast<float>(bits); }

using __half = _Float16;
float __half2float(__half value) { return value; }
__half __float2half_rn(float value) { return static_cast<__half>(value); }

struct __nv_bfloat16 {
  std::uint16_t bits;
};
float __bfloat162float(__nv_bfloat16 value) { return __uint_as_float(std::uint32_t{value.bits} << 16); }
__nv_bfloat16 __float2bfloat16_rn(float value) {
  const std::uint32_t bits = __float_as_uint(value);
  if (value != value) return {0x7fff};
  return {static_cast<std::uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

}  // namespace

#include "filters.cuh"
#include "launch.h"

namespace dudley {

template <class Job>
void emulate(void (*kernel)(Batch<Job>), const Batch<Job>& batch) {
  pthread_barrier_init(&block_barrier, nullptr, kThreads);
  for (auto& barrier : warp_barriers) pthread_barrier_init(&barrier, nullptr, 32);
  std::vector<std::thread> threads;
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      threadIdx.x = thread;
      for (blockIdx.x = 0; blockIdx.x < static_cast<unsigned>(batch.blocks); ++blockIdx.x) {
        kernel(batch);
        __syncthreads();  // the next block takes over the shared memory
      }
    });
  }
  for (auto& thread : threads) thread.join();
  pthread_barrier_destroy(&block_barrier);
  for (auto& barrier : warp_barriers) pthread_barrier_destroy(&barrier);
}

void launch(const Batch<PrepareJob>& batch, int, Address) { emulate(prepare_filters, batch); }
void launch(const Batch<ProjectJob>& batch, int, Address) { emulate(project_grads, batch); }
std::string probe(int) { return ""; }

}  // namespace dudley
