// Turns run-time dtypes and sizes into template arguments, for both the CPU and CUDA compilers.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "oprack/basics.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
#endif

namespace oprack {

#ifdef __CUDACC__
using Half = __half;
using BFloat16 = __nv_bfloat16;
#else
using Half = torch::headeronly::Half;
using BFloat16 = torch::headeronly::BFloat16;
#endif

// Calls `body.operator()<T>()` with the element type of `dtype`.
template <typename Body>
void dispatch_float(DType dtype, Body&& body) {
  if (dtype == DType::kFloat32) return body.template operator()<float>();
  if (dtype == DType::kFloat16) return body.template operator()<Half>();
  if (dtype == DType::kBFloat16) return body.template operator()<BFloat16>();
  throw std::logic_error("oprack: a kernel was given a dtype that its binding must refuse");
}

template <typename Body>
void dispatch_float_or_double(DType dtype, Body&& body) {
  if (dtype == DType::kFloat64) return body.template operator()<double>();
  dispatch_float(dtype, body);
}

// The type in which a few values of T are added up.
template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename Body>
void dispatch_number(DType dtype, Body&& body) {
  if (dtype == DType::kInt32) return body.template operator()<int32_t>();
  if (dtype == DType::kInt64) return body.template operator()<int64_t>();
  dispatch_float(dtype, body);
}

// Calls `body.operator()<kChoice>()` for the choice that equals `value`.
template <int... kChoices, typename Body>
void dispatch_int(int value, Body&& body) {
  if (!((value == kChoices && (body.template operator()<kChoices>(), true)) || ...)) {
    throw std::logic_error("oprack: a launch plan names a kernel that was not compiled");
  }
}

// Calls `body.operator()<kWidth>()` with the elements of T in a full vector, or with 1.
template <typename T, typename Body>
void dispatch_vector(bool aligned, Body&& body) {
  if (aligned) return body.template operator()<int{kVectorBytes / sizeof(T)}>();
  body.template operator()<1>();
}

}  // namespace oprack
