// Ways around page faults, which on fresh memory can cost as much as the conv that fills it.
#pragma once

#include "kernels.h"

namespace dudley::cpu {

// Working memory for a worker of the calling thread, kept between calls.
float* scratch(int worker, int slot, Index floats);

// glibc hands freed memory back to the system once there is twice as much as the largest block that
// it has seen freed, up to 32 MiB. Freeing one such block takes it straight to that limit, and
// overrides nothing that the user has set.
void retain_freed_memory();

// For a tensor that is about to be filled. Linux may ignore it, and other systems do.
void prefer_huge_pages(std::uintptr_t address, Index bytes);

}  // namespace dudley::cpu
