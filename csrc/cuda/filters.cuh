// Weight norm for a whole model in one launch each way, one block a filter:
//
//   prepare    w  = g v / |v|                    cast, and repacked for the convs
//   project    dg = dw . v / |v|
//              dv = g / |v| (dw - dg v / |v|)    where dw is the sum of its split-K partials
#pragma once

#include <cfloat>
#include <cmath>

#include "block.cuh"

namespace dudley {

constexpr int kStage = 4096;  // gradient values held in shared memory at a time

// This block's job, and its filter within that job's layer.
template <class Job>
__device__ inline const Job& find_job(const Batch<Job>& batch, int& filter) {
  int index = 0;
  for (filter = blockIdx.x; filter >= batch.jobs[index].layer.filters; ++index) {
    filter -= batch.jobs[index].layer.filters;
  }
  return batch.jobs[index];
}

// Where `v` keeps the value at a channels-last position of a filter.
__device__ inline int stored_position(const Layer& layer, int position) {
  if (!layer.planar) return position;
  return position % layer.width * (layer.length / layer.width) + position / layer.width;
}

// A zero filter's norm counts as 1, so it stays zero and can still learn.
__device__ inline float filter_norm(const Layer& layer, std::int64_t start) {
  float squares = 0;
  with_type(layer.v, layer.type, [&](auto v) {
#pragma unroll 4
    for (int position = threadIdx.x; position < layer.length; position += kThreads) {
      const float value = widen(v[start + position]);
      squares += value * value;
    }
  });
  squares = block_sum(squares);
  return squares < FLT_MIN ? 1.0f : sqrtf(squares);
}

__device__ inline float round_to_tf32(float value) {
  // The carry could turn a NaN into a zero.
  return value == value ? __uint_as_float((__float_as_uint(value) + 0x1000u) & ~0x1fffu) : value;
}

__global__ void __launch_bounds__(kThreads)
    prepare_filters(const __grid_constant__ Batch<PrepareJob> batch) {
  int filter;
  const PrepareJob& job = find_job(batch, filter);
  const Layer& layer = job.layer;
  const std::int64_t start = std::int64_t{filter} * layer.length;
  const float scale =
      layer.g ? load(layer.g, layer.type, filter) / filter_norm(layer, start) : layer.gain;
  const std::int64_t first_row = std::int64_t{filter / layer.group_filters} * layer.length;
  const int column = filter % layer.group_filters;
  if (job.bias && threadIdx.x == 0) {
    store(job.bias_copy, layer.type, filter, layer.bias_gain * load(job.bias, layer.type, filter));
  }

  with_type(layer.v, layer.type, [&](auto v) {
#pragma unroll 4
    for (int position = threadIdx.x; position < layer.length; position += kThreads) {
      float value = scale * widen(__ldg(v + start + stored_position(layer, position)));
      if (job.transposed) {
        value = round_to_tf32(value);
        store(job.transposed, kFloat32, (first_row + position) * layer.group_filters + column, value);
      }
      store(job.weight, job.weight_type, start + position, value);
    }
  });
}

// stage[i] = the gradient at offset `start + i`, summed over the splits, for i below `count`.
// Afterwards a thread may read only the values i = threadIdx.x + k * kThreads.
__device__ inline void sum_splits(const ProjectJob& job, std::int64_t start, int count,
                                  float* stage) {
  // Short filters come with many splits, so the spare threads each take a slice of them.
  const int slices = count < kThreads ? kThreads / count : 1;
  const std::int64_t step = std::int64_t{job.layer.filters} * job.layer.length;
  with_type(job.partials, job.partials_type, [&](auto partials) {
    for (int index = threadIdx.x; index < slices * count; index += kThreads) {
      float sum = 0;
#pragma unroll 8
      for (int split = index / count; split < job.splits; split += slices) {
        sum += widen(partials[split * step + start + index % count]);
      }
      stage[index] = sum;
    }
  });
  if (slices == 1) return;
  __syncthreads();
  if (static_cast<int>(threadIdx.x) < count) {
    for (int slice = 1; slice < slices; ++slice) {
      stage[threadIdx.x] += stage[slice * count + threadIdx.x];
    }
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads)
    project_grads(const __grid_constant__ Batch<ProjectJob> batch) {
  __shared__ float stage[kStage];
  int filter;
  const ProjectJob& job = find_job(batch, filter);
  const Layer& layer = job.layer;
  const std::int64_t start = std::int64_t{filter} * layer.length;

  if (job.d_bias) {
    float sum = 0;
    for (std::int64_t split = threadIdx.x; split < job.bias_splits; split += kThreads) {
      sum += load(job.bias_partials, kFloat32, split * layer.filters + filter);
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) store(job.d_bias, layer.type, filter, layer.bias_gain * sum);
  }

  // Calls visit(offset in v, summed gradient). A filter that fits the stage is summed only once.
  bool staged = false;
  const auto for_each_value = [&](auto visit) {
    for (int first = 0; first < layer.length; first += kStage) {
      const int count = layer.length - first < kStage ? layer.length - first : kStage;
      if (!staged) sum_splits(job, start + first, count, stage);
      for (int index = threadIdx.x; index < count; index += kThreads) {
        visit(start + stored_position(layer, first + index), stage[index]);
      }
    }
    staged = layer.length <= kStage;
  };

  if (!layer.g) {
    for_each_value(
        [&](std::int64_t at, float grad) { store(job.d_v, layer.type, at, layer.gain * grad); });
    return;
  }
  const float norm = filter_norm(layer, start);
  float along = 0;
  for_each_value([&](std::int64_t at, float grad) { along += grad * load(layer.v, layer.type, at); });
  along = block_sum(along) / norm;
  if (threadIdx.x == 0) store(job.d_g, layer.type, filter, along);
  const float scale = load(layer.g, layer.type, filter) / norm;
  along /= norm;
  for_each_value([&](std::int64_t at, float grad) {
    store(job.d_v, layer.type, at, scale * (grad - along * load(layer.v, layer.type, at)));
  });
}

}  // namespace dudley
