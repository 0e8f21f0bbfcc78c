#include "oprack/ops/checks.h"

#include "oprack/ops/errors.h"

namespace oprack {

ArgumentChecks::ArgumentChecks(const char* op, const Tensor& first)
    : op_(op), device_index_(first.get_device_index()), on_gpu_(first.is_cuda()) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(first.get(), &device_type_));
}

std::string ArgumentChecks::device_name(int32_t type, int32_t index) {
  if (type == aoti_torch_device_type_cpu()) return "cpu";
  return type == aoti_torch_device_type_cuda() ? "cuda:" + std::to_string(index) : "another device";
}

void ArgumentChecks::fail(const std::string& message) const {
  throw Failure(op_ + (": " + message));
}

void ArgumentChecks::check_one_element(const Tensor& tensor, const char* name) const {
  check(tensor.numel() == 1, name, " must have one element, but has shape ", ShapeOf{tensor});
}

void ArgumentChecks::check_not_negative(int64_t value, const char* name) const {
  check(value >= 0, name, " is negative: ", value);
}

int64_t ArgumentChecks::check_rows(const Tensor& tensor, const char* name) const {
  check_device(tensor, name);
  check(tensor.dim() > 0, name, " must have a dimension, but is a scalar");
  return tensor.size(0);
}

void ArgumentChecks::check_device(const Tensor& tensor, const char* name) const {
  int32_t type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  const int32_t index = tensor.get_device_index();
  if (type == device_type_ && (!on_gpu() || index == device_index_)) return;
  check(false, name, " is on ", device_name(type, index), ", but the op runs on ",
        device_name(device_type_, device_index_));
}

void ArgumentChecks::check_rank(const Tensor& tensor, const char* name, int64_t rank) const {
  check(tensor.dim() == rank, name, " must be ", rank, "-D, but has shape ", ShapeOf{tensor});
}

DType ArgumentChecks::check_dtype(const Tensor& tensor, const char* name,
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

DType ArgumentChecks::check_float(const Tensor& tensor, const char* name) const {
  return check_dtype(tensor, name, {ScalarType::Float, ScalarType::Half, ScalarType::BFloat16});
}

DType ArgumentChecks::check_float_or_double(const Tensor& tensor, const char* name) const {
  return check_dtype(
      tensor, name,
      {ScalarType::Float, ScalarType::Half, ScalarType::BFloat16, ScalarType::Double});
}

}  // namespace oprack
