#include "lookup/pinned.h"

#include "oprack/launch.cuh"

namespace oprack {

void* allocate_pinned(const Gpu&, int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaHostAlloc(&memory, bytes, cudaHostAllocMapped);
  if (status != cudaErrorMemoryAllocation) check_cuda(status);
  cudaGetLastError();
  return memory;
}

void free_pinned(void* memory) {
  // It fails only as the process ends, when the driver has freed everything already.
  if (cudaFreeHost(memory) != cudaSuccess) cudaGetLastError();
}

bool is_pinned_or_managed(const Gpu&, const void* memory) {
  cudaPointerAttributes attributes;
  check_cuda(cudaPointerGetAttributes(&attributes, memory));
  return attributes.type == cudaMemoryTypeHost || attributes.type == cudaMemoryTypeManaged;
}

}  // namespace oprack
