#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "filters.cuh"
#include "launch.h"

namespace dudley {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

void launch(const Batch<PrepareJob>& batch, int device, Address stream) {
  check(cudaSetDevice(device));
  prepare_filters<<<batch.blocks, kThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(batch);
  check(cudaGetLastError());
}

void launch(const Batch<ProjectJob>& batch, int device, Address stream) {
  check(cudaSetDevice(device));
  project_grads<<<batch.blocks, kThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(batch);
  check(cudaGetLastError());
}

std::string probe(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, prepare_filters);
  cudaGetLastError();  // so that the next launch does not report this failure as its own
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace dudley
