#pragma once

#include "oprack/ops/call.h"

namespace oprack {

inline DType check_summable(const Call& call, const Tensor& tensor, const char* name) {
  return call.check_dtype(tensor, name,
                          {ScalarType::Int, ScalarType::Long, ScalarType::Float, ScalarType::Half,
                           ScalarType::BFloat16});
}

}  // namespace oprack
