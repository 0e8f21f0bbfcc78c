// The arguments that FP8 ops share.
#pragma once

#include "oprack/codecs/fp8.h"
#include "oprack/ops/call.h"

namespace oprack {

inline const float* one_float(Call& call, const Tensor& tensor, const char* name) {
  call.check_float(tensor, name);
  call.check_one_element(tensor, name);
  return call.floats(tensor);
}

inline AmaxLimit amax_limit(Call& call, const OptionalTensor& scale_ub) {
  return {scale_ub ? one_float(call, *scale_ub, "scale_ub") : nullptr,
          call.errors("scale_ub is {f}, but must be positive")};
}

}  // namespace oprack
