#include "oprack/call.h"

#include <dlfcn.h>

#include <cstdlib>

#include "oprack/pages.h"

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

std::string device_name(int32_t type, int32_t index) {
  if (type == aoti_torch_device_type_cpu()) return "cpu";
  return type == aoti_torch_device_type_cuda() ? "cuda:" + std::to_string(index) : "another device";
}

}  // namespace

bool env_flag(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && std::string_view(value) == "1";
}

Call::Call(const char* op, const Tensor& first) : op_(op), device_index_(first.get_device_index()) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(first.get(), &device_type_));
  if (first.is_cuda()) enter_gpu();
}

void Call::enter_gpu() {
  if constexpr (kWithCuda) {
    on_gpu_ = true;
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

void Call::fail(const std::string& message) const { throw Failure(op_ + (": " + message)); }

bool Call::sync_checks() {
  static const bool enabled = env_flag("OPRACK_SYNC_CHECKS");
  return enabled;
}

void Call::raise_findings() {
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

void Call::check_one_element(const Tensor& tensor, const char* name) const {
  check(tensor.numel() == 1, name, " must have one element, but has shape ", ShapeOf{tensor});
}

void Call::check_not_negative(int64_t value, const char* name) const {
  check(value >= 0, name, " is negative: ", value);
}

int64_t Call::check_rows(const Tensor& tensor, const char* name) const {
  check_device(tensor, name);
  check(tensor.dim() > 0, name, " must have a dimension, but is a scalar");
  return tensor.size(0);
}

void Call::check_device(const Tensor& tensor, const char* name) const {
  int32_t type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  const int32_t index = tensor.get_device_index();
  if (type == device_type_ && (!on_gpu() || index == device_index_)) return;
  check(false, name, " is on ", device_name(type, index), ", but the op runs on ",
        device_name(device_type_, device_index_));
}

void Call::check_rank(const Tensor& tensor, const char* name, int64_t rank) const {
  check(tensor.dim() == rank, name, " must be ", rank, "-D, but has shape ", ShapeOf{tensor});
}

DType Call::check_dtype(const Tensor& tensor, const char* name,
                        std::initializer_list<ScalarType> allowed) const {
  check_device(tensor, name);
  const ScalarType dtype = tensor.scalar_type();
  if (std::ranges::find(allowed, dtype) == allowed.end()) {
    std::ostringstream choices;
    for (const ScalarType& choice : allowed) {
      const bool last = &choice == allowed.end() - 1;
      choices << (&choice == allowed.begin() ? "" : last ? " or " : ", ") << NameOf{choice};
    }
    check(false, name, " must be ", choices.str(), ", but is ", NameOf{dtype});
  }
  return to_dtype(dtype);
}

DType Call::check_float(const Tensor& tensor, const char* name) const {
  return check_dtype(tensor, name, {ScalarType::Float, ScalarType::Half, ScalarType::BFloat16});
}

DType Call::check_float_or_double(const Tensor& tensor, const char* name) const {
  return check_dtype(
      tensor, name,
      {ScalarType::Float, ScalarType::Half, ScalarType::BFloat16, ScalarType::Double});
}

IndexView Call::indices(const Tensor& tensor, const char* name) {
  const DType dtype = check_dtype(tensor, name, {ScalarType::Int, ScalarType::Long});
  return {data(tensor), dtype == DType::kInt64};
}

IndexView Call::offsets(const Tensor& tensor, const char* name) {
  check(tensor.dim() == 1 && tensor.numel() > 0, name, " must be 1-D and not empty, but has shape ",
        ShapeOf{tensor});
  return indices(tensor, name);
}

const void* Call::data(const Tensor& tensor) {
  return temporaries_.emplace_back(contiguous(tensor)).const_data_ptr();
}

const float* Call::floats(const Tensor& tensor) {
  return static_cast<const float*>(data(converted(tensor, ScalarType::Float)));
}

Matrix Call::matrix(const Tensor& tensor) {
  const int64_t rows = leading_size(tensor), width = tensor.sizes().back();
  const bool strided_rows = tensor.dim() == 2 && rows > 1 && tensor.stride(1) == 1;
  const Tensor& source = temporaries_.emplace_back(strided_rows ? tensor : contiguous(tensor));
  return {source.const_data_ptr(), rows, width, strided_rows ? tensor.stride(0) : width};
}

Matrix Call::byte_rows(const Tensor& tensor) {
  const int64_t width = row_bytes(tensor);
  if (tensor.dim() != 2) return {data(tensor), tensor.size(0), width, width};
  const Matrix rows = matrix(tensor);
  return {rows.data, rows.rows, width, rows.stride * static_cast<int64_t>(tensor.element_size())};
}

Tensor Call::empty(Sizes sizes, ScalarType dtype) const {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  std::vector<int64_t> strides(sizes.size());
  uint64_t count = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    strides[i] = count;
    count *= std::max<int64_t>(sizes[i], 1);
  }
  const int32_t code = to<int32_t>(from(dtype));
  AtenTensorHandle handle = nullptr;
  const AOTITorchError status = aoti_torch_empty_strided(
      sizes.size(), sizes.data(), strides.data(), code, device_type_, device_index_, &handle);
  if (status != TORCH_SUCCESS) {  // The ABI drops torch's own message.
    check(false, on_gpu() ? kNoGpuMemory : kNoHostMemory, " Tried to allocate ",
          count * aoti_torch_dtype_element_size(code), " bytes on ",
          device_name(device_type_, device_index_));
  }
  const Tensor result(handle);
  if (!on_gpu()) {
    advise_huge_pages(result.mutable_data_ptr(), result.numel() * result.element_size());
  }
  return result;
}

Tensor Call::empty_rows(int64_t rows, const Tensor& like) const {
  std::vector<int64_t> shape = like.sizes().vec();
  shape[0] = rows;
  return empty(shape, like.scalar_type());
}

void* Call::scratch_bytes(int64_t bytes) {
  return temporaries_.emplace_back(empty({bytes}, ScalarType::Byte)).mutable_data_ptr();
}

void Call::copy(const Tensor& to, const Tensor& from) const {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(to.get(), from.get(), 0));
}

Tensor Call::contiguous(const Tensor& tensor) const {
  return tensor.is_contiguous() ? tensor : converted(tensor, tensor.scalar_type());
}

Tensor Call::converted(const Tensor& tensor, ScalarType dtype) const {
  if (tensor.is_contiguous() && tensor.scalar_type() == dtype) return tensor;
  Tensor result = empty(tensor.sizes(), dtype);
  copy(result, tensor);
  return result;
}

}  // namespace oprack
