#include "oprack/ops/memory.h"

#include <array>

#include "oprack/gpu.h"
#include "oprack/ops/errors.h"
#include "oprack/pages_cpu.h"

namespace oprack {
namespace {

// Of a contiguous tensor. The heap is slow enough to show in a small call.
class Strides {
  std::array<int64_t, 8> few_;
  std::vector<int64_t> many_;

 public:
  int64_t* const data;
  uint64_t count = 1;

  explicit Strides(Sizes sizes)
      : many_(sizes.size() > few_.size() ? sizes.size() : 0),
        data(many_.empty() ? few_.data() : many_.data()) {
    for (size_t i = sizes.size(); i-- > 0;) {
      data[i] = count;
      count *= std::max<int64_t>(sizes[i], 1);
    }
  }
};

}  // namespace

IndexView CallMemory::indices(const Tensor& tensor, const char* name) {
  const DType dtype = check_dtype(tensor, name, {ScalarType::Int, ScalarType::Long});
  return {data(tensor), dtype == DType::kInt64};
}

IndexView CallMemory::offsets(const Tensor& tensor, const char* name) {
  check(tensor.dim() == 1 && tensor.numel() > 0, name, " must be 1-D and not empty, but has shape ",
        ShapeOf{tensor});
  return indices(tensor, name);
}

const void* CallMemory::data(const Tensor& tensor) {
  return temporaries_.emplace_back(contiguous(tensor)).const_data_ptr();
}

const float* CallMemory::floats(const Tensor& tensor) {
  return static_cast<const float*>(data(converted(tensor, ScalarType::Float)));
}

Matrix CallMemory::matrix(const Tensor& tensor) {
  const int64_t rows = leading_size(tensor), width = tensor.sizes().back();
  const bool strided_rows = tensor.dim() == 2 && rows > 1 && tensor.stride(1) == 1;
  const Tensor& source = temporaries_.emplace_back(strided_rows ? tensor : contiguous(tensor));
  return {source.const_data_ptr(), rows, width, strided_rows ? tensor.stride(0) : width};
}

Matrix CallMemory::byte_rows(const Tensor& tensor) {
  const int64_t width = row_bytes(tensor);
  if (tensor.dim() != 2) return {data(tensor), tensor.size(0), width, width};
  const Matrix rows = matrix(tensor);
  return {rows.data, rows.rows, width, rows.stride * static_cast<int64_t>(tensor.element_size())};
}

Tensor CallMemory::empty(Sizes sizes, ScalarType dtype) const {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  const Strides strides(sizes);
  const int32_t code = to<int32_t>(from(dtype));
  AtenTensorHandle handle = nullptr;
  const AOTITorchError status = aoti_torch_empty_strided(
      sizes.size(), sizes.data(), strides.data, code, device_type_, device_index_, &handle);
  if (status != TORCH_SUCCESS) {  // The ABI drops torch's own message.
    check(false, on_gpu() ? kNoGpuMemory : kNoHostMemory, " Tried to allocate ",
          strides.count * aoti_torch_dtype_element_size(code), " bytes on ",
          device_name(device_type_, device_index_));
  }
  Tensor result(handle);
  if (!on_gpu() && strides.count > 1024) {
    advise_huge_pages(result.mutable_data_ptr(), result.numel() * result.element_size());
  }
  return result;
}

Tensor CallMemory::empty_rows(int64_t rows, const Tensor& like) const {
  std::vector<int64_t> shape = like.sizes().vec();
  shape[0] = rows;
  return empty(shape, like.scalar_type());
}

Tensor CallMemory::start_of(const Tensor& flat, Sizes sizes) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(flat.get(), sizes.size(), sizes.data(),
                                                        Strides(sizes).data, 0, &handle));
  return Tensor(handle);
}

void* CallMemory::scratch_bytes(int64_t bytes) {
  return temporaries_.emplace_back(empty({bytes}, ScalarType::Byte)).mutable_data_ptr();
}

void CallMemory::copy(const Tensor& to, const Tensor& from) const {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(to.get(), from.get(), 0));
}

Tensor CallMemory::contiguous(const Tensor& tensor) const {
  return tensor.is_contiguous() ? tensor : converted(tensor, tensor.scalar_type());
}

Tensor CallMemory::converted(const Tensor& tensor, ScalarType dtype) const {
  if (tensor.is_contiguous() && tensor.scalar_type() == dtype) return tensor;
  Tensor result = empty(tensor.sizes(), dtype);
  copy(result, tensor);
  return result;
}

}  // namespace oprack
