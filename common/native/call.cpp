#include "oprack/call.h"

#include <dlfcn.h>

#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "oprack/pages.h"

namespace oprack {
namespace {

std::atomic<ErrorRecords*> gpu_records;
std::atomic<uint64_t> used_gpus;
std::atomic<uint64_t> gpu_calls;

// Empties `record` if it is full. Two threads may race for a GPU record.
std::optional<std::string> take_if_full(ErrorRecord& record) {
  static std::mutex mutex;
  if (!record.full()) return std::nullopt;
  const std::lock_guard lock(mutex);
  return record.full() ? std::optional(record.take()) : std::nullopt;
}

void surface(ErrorRecords& records, const char* remark) {
  if (const auto message = take_if_full(records.warning)) warn(*message);
  if (const auto message = take_if_full(records.error)) throw Failure(*message + remark);
}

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

std::string ErrorRecord::take() {
  std::string message = std::string(op) + ": " + format;
  for (int i = 0; i < 3; ++i) {
    const size_t at = message.find(std::string{'{', static_cast<char>('0' + i), '}'});
    if (at != std::string::npos) message.replace(at, 3, std::to_string(values[i]));
  }
  if (const size_t at = message.find("{f}"); at != std::string::npos) {
    char text[16];
    std::snprintf(text, sizeof(text), "%g", std::bit_cast<float>(static_cast<int32_t>(values[0])));
    message.replace(at, 3, text);
  }
  muted_call = call;
  std::atomic_ref(state).store(kEmpty, std::memory_order_release);
  return message;
}

std::ostream& operator<<(std::ostream& out, ShapeOf shape) {
  out << '[';
  for (int64_t i = 0; i < shape.tensor.dim(); ++i) out << (i ? ", " : "") << shape.tensor.size(i);
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, NameOf name) {
  static constexpr std::pair<ScalarType, const char*> kRenamed[] = {
      {ScalarType::Byte, "uint8"},    {ScalarType::Char, "int8"},     {ScalarType::Short, "int16"},
      {ScalarType::Int, "int32"},     {ScalarType::Long, "int64"},    {ScalarType::Half, "float16"},
      {ScalarType::Float, "float32"}, {ScalarType::Double, "float64"}};
  for (const auto& [dtype, text] : kRenamed) {
    if (dtype == name.dtype) return out << text;
  }
  for (const char* c = torch::headeronly::toString(name.dtype); *c; ++c) {
    out << static_cast<char>(std::tolower(*c));
  }
  return out;
}

DType to_dtype(ScalarType dtype) {
  static constexpr std::pair<ScalarType, DType> kKnown[] = {
      {ScalarType::Int, DType::kInt32},         {ScalarType::Long, DType::kInt64},
      {ScalarType::Float, DType::kFloat32},     {ScalarType::Half, DType::kFloat16},
      {ScalarType::BFloat16, DType::kBFloat16}, {ScalarType::Float8_e4m3fn, DType::kE4M3},
      {ScalarType::Float8_e5m2, DType::kE5M2},  {ScalarType::Double, DType::kFloat64}};
  for (const auto& [theirs, ours] : kKnown) {
    if (theirs == dtype) return ours;
  }
  return DType::kOther;
}

void warn(const std::string& message) { aoti_torch_warn("oprack", "oprack", 0, message.c_str()); }

bool env_flag(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && std::string_view(value) == "1";
}

int64_t leading_size(const Tensor& tensor) {
  int64_t size = 1;
  for (int64_t i = 0; i + 1 < tensor.dim(); ++i) size *= tensor.size(i);
  return size;
}

int64_t row_bytes(const Tensor& tensor) {
  int64_t bytes = tensor.element_size();
  for (const int64_t size : tensor.sizes().slice(1)) bytes *= size;
  return bytes;
}

IndexOutput index_output(const Tensor& tensor) {
  return {tensor.mutable_data_ptr(), tensor.scalar_type() == ScalarType::Long};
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
    static ErrorRecords* const records = gpu_records = allocate_pinned_records();
    records_ = records;
    used_gpus |= uint64_t{1} << device_index_;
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
    check(false, "out of memory on ", device_name(device_type_, device_index_),
          ": tried to allocate ", count * aoti_torch_dtype_element_size(code), " bytes");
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

// The Python side of `check_errors()`, called through ctypes.
extern "C" {

__attribute__((visibility("default"))) uint64_t oprack_used_gpus() { return oprack::used_gpus; }

// Moves the recorded error or warning, if there is one, into `text`.
__attribute__((visibility("default"))) bool oprack_take_record(bool warning, char* text, int size) {
  oprack::ErrorRecords* records = oprack::gpu_records;
  if (records == nullptr) return false;
  const auto message = oprack::take_if_full(warning ? records->warning : records->error);
  if (message) std::snprintf(text, size, "%s", message->c_str());
  return message.has_value();
}
}
