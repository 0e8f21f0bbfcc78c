// What the launchers of the tensor core kernels share.
#pragma once

#include <atomic>

#include "oprack/launch.cuh"

namespace oprack {

// A scale that spans all of k may cover any number of columns; others cover a power of two.
inline int shift_for(int columns, int k) {
  return columns >= k ? 31 : std::countr_zero(unsigned(columns));
}

// Enters `kernel_of(i)` for every `kStep`th constant i from `kIndex` on.
template <int kIndex, int kStep, int kCount, typename KernelOf>
bool enter_kernels(const void* (&kernels)[kCount], KernelOf kernel_of) {
  if constexpr (kIndex < kCount) {
    kernels[kIndex] = kernel_of(std::integral_constant<int, kIndex>{});
    enter_kernels<kIndex + kStep, kStep>(kernels, kernel_of);
  }
  return true;
}

// Loads a kernel at its first use on a device. `ready_on` has a bit for each device.
inline void allow_shared_memory(const Gpu& gpu, const void* kernel, int bytes,
                                std::atomic<uint64_t>& ready_on) {
  if (ready_on >> gpu.device & 1) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  ready_on |= uint64_t{1} << gpu.device;
}

// The kernel may start while its predecessor runs, and must wait for that itself.
template <typename Arguments>
void launch_in_clusters(const Gpu& gpu, const void* kernel, int blocks, int cluster, int threads,
                        int shared_bytes, const Arguments& arguments) {
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {unsigned(cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(blocks),
                                  .blockDim = dim3(threads),
                                  .dynamicSmemBytes = size_t(shared_bytes),
                                  .stream = stream_of(gpu),
                                  .attrs = attributes,
                                  .numAttrs = cluster > 1 ? 2u : gpu.overlap_launches};
  void* addresses[] = {const_cast<Arguments*>(&arguments)};
  check_cuda(cudaLaunchKernelExC(&config, kernel, addresses));
}

}  // namespace oprack
