#include <cstring>
#include <mutex>
#include <new>

#include "oprack/launch.cuh"

namespace oprack {
namespace {

constexpr int kMaxDevices = 64;
constexpr int kThreads = 256;

struct Payload {
  static constexpr int kWords = 1000;  // Kernel arguments may take 4 KB.
  uint32_t words[kWords];
};

__global__ void upload_kernel(uint32_t* destination, const __grid_constant__ Payload payload,
                              int words) {
  enter_kernel();
  const int64_t i = global_thread();
  if (i < words) destination[i] = payload.words[i];
}

__global__ void zero_kernel(uint32_t* destination, int64_t words) {
  enter_kernel();
  const int64_t first = global_thread() * 4;
  if (first + 4 <= words) {
    *reinterpret_cast<uint4*>(destination + first) = uint4{};
  } else {
    for (int64_t i = first; i < words; ++i) destination[i] = 0;
  }
}

// Lets this thread make one-off set-up calls while a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { check_cuda(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

GpuInfo query(int device) {
  const RelaxedCapture relaxed;
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, name, device));
    return value;
  };
  // Code compiled for an older target lacks the wait in `enter_kernel`, whatever GPU runs it.
  cudaFuncAttributes code{};
  check_cuda(cudaFuncGetAttributes(&code, zero_kernel));
  return {attribute(cudaDevAttrComputeCapabilityMajor) * 10 +
              attribute(cudaDevAttrComputeCapabilityMinor),
          code.ptxVersion, attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), code.ptxVersion >= 90};
}

}  // namespace

const GpuInfo& gpu_info(int device) {
  static GpuInfo infos[kMaxDevices];
  static std::atomic<bool> known[kMaxDevices];
  static std::mutex mutex;
  if (!in_range(device, kMaxDevices)) throw std::runtime_error("GPU numbers must be below 64");
  if (!known[device].load(std::memory_order_acquire)) {
    const std::lock_guard lock(mutex);
    if (!known[device]) infos[device] = query(device);
    known[device].store(true, std::memory_order_release);
  }
  return infos[device];
}

bool is_capturing(const Gpu& gpu) {
  if (gpu.stream == nullptr) return false;  // The default stream cannot be captured.
  cudaStreamCaptureStatus status;
  check_cuda(cudaStreamIsCapturing(stream_of(gpu), &status));
  return status != cudaStreamCaptureStatusNone;
}

void synchronize(const Gpu& gpu) { check_cuda(cudaStreamSynchronize(stream_of(gpu))); }

ErrorRecords* allocate_pinned_records() {
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  check_cuda(
      cudaHostAlloc(&memory, sizeof(ErrorRecords), cudaHostAllocMapped | cudaHostAllocPortable));
  return new (memory) ErrorRecords;
}

void upload(const Gpu& gpu, void* destination, const void* source, int64_t bytes) {
  for (int64_t done = 0; done < bytes / 4; done += Payload::kWords) {
    const int words = std::min<int64_t>(Payload::kWords, bytes / 4 - done);
    Payload payload{};
    std::memcpy(payload.words, static_cast<const uint32_t*>(source) + done, words * 4);
    launch(gpu, upload_kernel, ceil_div(words, kThreads), kThreads,
           static_cast<uint32_t*>(destination) + done, payload, words);
  }
}

void download(const Gpu& gpu, void* destination, const void* source, int64_t bytes) {
  check_cuda(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToHost, stream_of(gpu)));
  synchronize(gpu);
}

void zero(const Gpu& gpu, void* destination, int64_t bytes) {
  launch(gpu, zero_kernel, ceil_div(bytes, kThreads * sizeof(uint4)), kThreads,
         static_cast<uint32_t*>(destination), bytes / 4);
}

}  // namespace oprack
