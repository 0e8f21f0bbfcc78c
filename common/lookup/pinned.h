// Host memory that a GPU reads and writes in place, for MANAGED tables. torch's own pinned
// allocator would round a table up to a power of two, and keep it after its module is gone.
#pragma once

#include "oprack/gpu.h"

namespace oprack {

// Returns null if the host has no such room.
void* allocate_pinned(const Gpu& gpu, int64_t bytes);
void free_pinned(void* memory);  // Waits for the GPU.
bool is_pinned_or_managed(const Gpu& gpu, const void* memory);

}  // namespace oprack
