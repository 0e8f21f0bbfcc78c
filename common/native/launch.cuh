// Kernel launch, with each kernel's start overlapping its predecessor's end on sm_90 and later.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "oprack/gpu.h"

namespace oprack {

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Leave nothing behind for the next call to trip over.
  if (status == cudaErrorMemoryAllocation) throw std::runtime_error(kNoGpuMemory);
  std::string message = std::string("CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorInsufficientDriver) {
    message += "; this wheel does not match the GPU or its driver: run `oprack doctor`";
  }
  throw std::runtime_error(message);
}

inline cudaStream_t stream_of(const Gpu& gpu) { return static_cast<cudaStream_t>(gpu.stream); }

// The two halves of `enter_kernel`, for a kernel that has work to do between them.
__device__ __forceinline__ void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_successor_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Every kernel started by `launch` calls this before it touches global memory: it may have been
// scheduled while its predecessor still runs. Such kernels use neither __restrict__ nor __ldg,
// whose loads the compiler may move above the wait.
__device__ __forceinline__ void enter_kernel() {
  wait_for_predecessor();
  let_successor_start();
}

__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

template <typename... Parameters, typename... Arguments>
void launch(const Gpu& gpu, void (*kernel)(Parameters...), int64_t blocks, int threads,
            const Arguments&... arguments) {
  if (blocks == 0) return;  // An empty grid is a launch error.
  if (blocks > INT32_MAX) throw std::runtime_error("the problem needs more than 2^31 GPU blocks");
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.stream = stream_of(gpu);
  config.attrs = &overlap;
  config.numAttrs = gpu.overlap_launches;
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Runs one of CUB's device algorithms, `algorithm(scratch, bytes)`, which first says what it needs.
template <typename Algorithm>
void run_cub(const Gpu& gpu, const Algorithm& algorithm) {
  size_t bytes = 0;
  check_cuda(algorithm(nullptr, bytes));
  check_cuda(algorithm(gpu.allocate<char>(bytes), bytes));
}

template <typename Job>
__global__ void each_kernel(const __grid_constant__ Job job, int64_t count) {
  enter_kernel();
  if (global_thread() < count) job(global_thread());
}

// Calls `job(i)` for each i in [0, count), a thread each.
template <typename Job>
void launch_each(const Gpu& gpu, int64_t count, const Job& job, int block = 256) {
  launch(gpu, each_kernel<Job>, ceil_div(count, block), block, job, count);
}

}  // namespace oprack
