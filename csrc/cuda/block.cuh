// Typed memory access and sums over a block. The includer provides CUDA's half types.
#pragma once

#include "jobs.h"

namespace dudley {

constexpr int kThreads = 256;

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
__device__ inline float widen(__half value) { return __half2float(value); }

// Calls `body` with a typed pointer, so that its loops hold no branch on the type.
template <class Body>
__device__ inline void with_type(Address address, Type type, Body body) {
  if (type == kFloat32) {
    body(reinterpret_cast<const float*>(address));
  } else if (type == kBFloat16) {
    body(reinterpret_cast<const __nv_bfloat16*>(address));
  } else {
    body(reinterpret_cast<const __half*>(address));
  }
}

__device__ inline float load(Address address, Type type, std::int64_t index) {
  float value;
  with_type(address, type, [&](auto values) { value = widen(values[index]); });
  return value;
}

__device__ inline void store(Address address, Type type, std::int64_t index, float value) {
  if (type == kFloat32) {
    reinterpret_cast<float*>(address)[index] = value;
  } else if (type == kBFloat16) {
    reinterpret_cast<__nv_bfloat16*>(address)[index] = __float2bfloat16_rn(value);
  } else {
    reinterpret_cast<__half*>(address)[index] = __float2half_rn(value);
  }
}

// Every thread gets the total. The order of the additions is fixed.
__device__ inline float block_sum(float value) {
  __shared__ float warp_sums[kThreads / 32];
  for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffffu, value, distance);
  }
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  float total = 0;
  for (float sum : warp_sums) total += sum;
  __syncthreads();  // the next call writes warp_sums again
  return total;
}

}  // namespace dudley
