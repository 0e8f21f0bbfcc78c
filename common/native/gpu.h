// What a launcher knows of the GPU, free of torch and CUDA headers. Implemented in gpu.cu.
#pragma once

#include <functional>

#include "oprack/error_record.h"

namespace oprack {

// The batch-size finders of accelerate and Lightning know a failed allocation by torch's own words.
inline constexpr const char* kNoGpuMemory = "CUDA out of memory.";

struct GpuInfo {
  int arch = 0;       // 90 for sm_90.
  int code_arch = 0;  // What the kernels that run on it were compiled for, which may be older.
  int sm_count = 0;
  int shared_bytes = 0;           // The most that a block can have. Each takes 1 KB more of its SM.
  bool overlap_launches = false;  // Whether `launch` may use programmatic dependent launch.
};

struct Gpu : GpuInfo {
  int device = 0;
  void* stream = nullptr;
  bool capturing = false;  // Whether the stream records a CUDA graph.
  // Scratch memory from torch's allocator, valid for all work that this op call queues.
  std::function<void*(int64_t bytes)> allocate_bytes;

  template <typename T>
  T* allocate(int64_t count) const {
    return static_cast<T*>(allocate_bytes(count * int64_t{sizeof(T)}));
  }
};

// These describe the current device, which `device` must name.
const GpuInfo& gpu_info(int device);
bool is_capturing(const Gpu& gpu);
void synchronize(const Gpu& gpu);

// This library's records, allocated at the first GPU call: a process that forks before that has
// touched no CUDA state.
ErrorRecords* allocate_pinned_records();

// Copies host bytes to 4-byte aligned GPU memory inside kernel arguments. Unlike a memcpy, that
// never waits, and a CUDA graph keeps the bytes themselves. `bytes` is a multiple of 4.
void upload(const Gpu& gpu, void* destination, const void* source, int64_t bytes);

// Waits for the stream, and copies GPU bytes to the host.
void download(const Gpu& gpu, void* destination, const void* source, int64_t bytes);

// Zeroes 16-byte aligned GPU memory. The next kernel may read older data before it calls
// `enter_kernel`: only the zeroed bytes can be pending then. `bytes` is a multiple of 4.
void zero(const Gpu& gpu, void* destination, int64_t bytes);

}  // namespace oprack
