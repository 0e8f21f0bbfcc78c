#include "oprack/ops/call.h"

#include <dlfcn.h>

#include "oprack/environment.h"

namespace oprack {
namespace {

std::atomic<uint64_t> gpu_calls;

// Only libtorch_cuda has this function, and the same binary must load beside a CPU-only torch.
[[maybe_unused]] void* current_stream(int32_t device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const Getter getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (!symbol) throw std::runtime_error("oprack: this torch has no NVIDIA CUDA support");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(device, &stream));
  return stream;
}

}  // namespace

Call::Call(const char* op, const Tensor& first) : CallMemory(op, first) {
  if (on_gpu()) enter_gpu();
}

void Call::enter_gpu() {
  if constexpr (kWithCuda) {
    if (torch::stable::accelerator::getCurrentDeviceIndex() != device_index_) {
      guard_.emplace(device_index_);
    }
    static_cast<GpuInfo&>(gpu_) = gpu_info(device_index_);
    gpu_.device = device_index_;
    gpu_.stream = current_stream(device_index_);
    gpu_.allocate_bytes = [this](int64_t bytes) { return scratch_bytes(bytes); };
    records_ = &records_of_gpu(device_index_);
    gpu_.capturing = is_capturing(gpu_);
    if (gpu_.capturing) return;
    number_ = ++gpu_calls;
    surface(*records_, " (in an earlier GPU call; OPRACK_SYNC_CHECKS=1 raises from that call)");
  } else {
    fail(
        "got a CUDA tensor, but this wheel is CPU-only. With nvcc installed, rebuild it: "
        "TORCH_CUDA_ARCH_LIST=<your GPU, such as 9.0a> pip install --force-reinstall --no-deps "
        "--no-cache-dir <its folder>");
  }
}

bool Call::sync_checks() {
  static const bool enabled = env_flag("OPRACK_SYNC_CHECKS");
  return enabled;
}

void Call::raise_errors() {
  if (capturing()) return;
  if constexpr (kWithCuda) {
    if (on_gpu()) synchronize(gpu_);
  }
  surface(*records_, "");
}

void Call::check_can_wait(const char* advice, const char* name) const {
  check(!capturing(), "a CUDA graph capture cannot wait for the size of the result; ", advice,
        name);
}

int64_t Call::read(const IndexView& values, int64_t i) {
  int64_t value = 0;
  run([&] { value = values[i]; },
      [&](const auto& gpu) {
        value = with_pointer(values, [&]<typename Index>(const Index* data) -> int64_t {
          Index found = 0;
          download(gpu, &found, data + i, sizeof(Index));
          return found;
        });
      });
  surface(*records_, "");
  return value;
}

int64_t Call::given_or_read(std::optional<int64_t> given, const char* name,
                            const IndexView& offsets, int64_t i) {
  if (given) {
    check_not_negative(*given, name);
    return *given;
  }
  check_can_wait("pass ", name);
  const int64_t size = read(offsets, i);
  check(size >= 0, "the offsets end at ", size, ", below zero");
  return size;
}

}  // namespace oprack
