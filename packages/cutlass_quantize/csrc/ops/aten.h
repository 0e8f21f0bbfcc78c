#pragma once

#include "oprack/ops/call.h"

namespace oprack {

// Calls an ATen op that returns one tensor.
template <typename... Arguments>
Tensor call_aten(const char* op, const char* overload, const Arguments&... arguments) {
  StableIValue stack[] = {torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(op, overload, stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

}  // namespace oprack
