// The boundary between the bindings and the CUDA runtime.
#pragma once

#include <string>

#include "jobs.h"

namespace dudley {

// Both throw std::runtime_error if the launch fails.
void launch(const Batch<PrepareJob>& batch, int device, Address stream);
void launch(const Batch<ProjectJob>& batch, int device, Address stream);

// Why the kernels cannot run on `device`, or "" if they can.
std::string probe(int device);

}  // namespace dudley
