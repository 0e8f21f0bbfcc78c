// Checks of an op's arguments, whose errors name the op, the argument and the value.
#pragma once

#include <initializer_list>
#include <sstream>

#include "oprack/ops/tensors.h"

namespace oprack {

class ArgumentChecks {
 public:
  // The op runs on the device of `first`.
  ArgumentChecks(const char* op, const Tensor& first);

  bool on_gpu() const { return on_gpu_; }

  template <typename... Parts>
  void check(bool ok, const Parts&... parts) const {
    if (ok) [[likely]]
      return;
    std::ostringstream message;
    (message << ... << parts);
    fail(message.str());
  }
  void check_device(const Tensor& tensor, const char* name) const;
  void check_rank(const Tensor& tensor, const char* name, int64_t rank) const;
  void check_one_element(const Tensor& tensor, const char* name) const;
  void check_not_negative(int64_t value, const char* name) const;
  // These four check the device as well.
  int64_t check_rows(const Tensor& tensor, const char* name) const;  // Has and returns a size(0).
  DType check_dtype(const Tensor& tensor, const char* name,
                    std::initializer_list<ScalarType> allowed) const;
  DType check_float(const Tensor& tensor, const char* name) const;
  DType check_float_or_double(const Tensor& tensor, const char* name) const;

 protected:
  [[noreturn]] void fail(const std::string& message) const;
  static std::string device_name(int32_t type, int32_t index);

  const char* op_;
  int32_t device_type_ = 0;
  int32_t device_index_;
  bool on_gpu_;
};

}  // namespace oprack
