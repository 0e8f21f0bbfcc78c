// What the forward and the backward of an experts layer share.
#pragma once

#include "gemm/activation.h"
#include "oprack/ops/call.h"
#include "pairs/token_rows.h"

namespace oprack {

inline Activation checked_activation(const Call& call, int64_t function, bool gated,
                                     double gate_limit, double up_limit, double alpha,
                                     double up_offset) {
  call.check(in_range(function, kFunctionCount), "there is no activation number ", function);
  call.check(gate_limit > 0 && up_limit > 0, "gate_limit and up_limit must be positive, but are ",
             gate_limit, " and ", up_limit);
  call.check(std::isfinite(float(alpha)) && std::isfinite(float(up_offset)),
             "alpha and up_offset must be finite, but are ", alpha, " and ", up_offset);
  return {Function(function), gated,        float(gate_limit),
          float(up_limit),    float(alpha), float(up_offset)};
}

// Each token's pairs, from the rows that the sort gave them.
inline Slots slots_of(Call& call, const int32_t* rows, int64_t pairs, int64_t top_k,
                      const OptionalTensor& weights) {
  Slots slots{.each = top_k, .count = pairs, .rows = {rows}, .row_count = pairs};
  if (weights) {
    slots.weight_dtype = call.check_float(*weights, "top_k_weights");
    slots.weights = call.data(*weights);
  }
  return slots;
}

// A move of bf16 rows between `tokens` tokens and their pairs, but for its source.
inline TokenRows move_of(const Slots& slots, int64_t tokens, const Tensor& out) {
  return {.slots = slots,
          .token_count = tokens,
          .width = out.sizes().back(),
          .dtype = DType::kBFloat16,
          .element_bytes = 2,
          .out = out.mutable_data_ptr(),
          .out_stride = out.sizes().back()};
}

}  // namespace oprack
