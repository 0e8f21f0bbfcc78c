// Checks of the arguments that several ops take.
#pragma once

#include "oprack/codecs/fp8.h"
#include "oprack/ops/call.h"
#include "permute/gather_scale.h"

namespace oprack {

ValidCount checked_valid_count(Call& call, const OptionalTensor& valid_token_count, int64_t all);

GatherScale checked_gather(Call& call, const Tensor& x, const Tensor& token_indices,
                           const Tensor& expert_indices, const Tensor& scores,
                           const OptionalTensor& valid_token_count);

// The experts from `start` (or the first) up to `end` (or the last). Their arguments are called
// `prefix` + "start" and `prefix` + "end".
Range checked_experts(const Call& call, std::optional<int64_t> start, std::optional<int64_t> end,
                      int64_t experts, const char* prefix);

// The results of a quantizing op, and the kernel's view of them.
struct Fp8Results {
  Tensor values, scales;
  Fp8Rows rows;
};
Fp8Results allocate_fp8(Call& call, int64_t rows, int64_t width, const OptionalTensor& scale_ub);

}  // namespace oprack
