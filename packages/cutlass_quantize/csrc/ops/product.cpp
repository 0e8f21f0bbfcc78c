#include "ops/product.h"

#include <mutex>

#include "gemm/gemm_plan.h"
#include "gemm/hopper/launch.h"
#include "gemm/hopper/ping_pong.h"
#include "gemm/skinny/skinny.h"
#include "oprack/environment.h"
#include "oprack/ops/fp8.h"
#include "ops/checks.h"

namespace oprack {
namespace {

#ifdef OPRACK_WITH_SM90A
constexpr bool kWithSm90a = true;
#else
constexpr bool kWithSm90a = false;
#endif

std::atomic<int> forced_candidate = -1;

// TMA wants aligned rows that do not overlap, even if there is only one; the rest is copied.
Matrix aligned_rows(Call& call, const Tensor& tensor) {
  const int64_t bytes = tensor.element_size();
  Matrix rows = call.matrix(tensor);
  if (aligned_to(kVectorBytes, rows.data, rows.stride * bytes) && rows.stride >= rows.width) {
    return rows;
  }
  rows.stride = round_up(rows.width, kVectorBytes / bytes);
  Tensor padded = call.empty({rows.rows, rows.stride}, tensor.scalar_type());
  rows.data = call.data(padded);
  call.copy(torch::stable::view(torch::stable::narrow(padded, 1, 0, rows.width), tensor.sizes()),
            tensor);
  return rows;
}

// Whether the kernels can find a column's scale with a shift.
bool is_shiftable(int columns, int least, int k) {
  return columns >= k || (columns >= least && std::has_single_bit(unsigned(columns)));
}

// Planning takes nearly as long as a launch, and a model repeats a few shapes.
GemmPlan remembered_plan(const GemmShape& shape, int sm_count) {
  struct Planned {
    GemmShape shape;
    int sm_count;
    GemmPlan plan;
  };
  thread_local std::array<Planned, 16> recent{};
  thread_local size_t oldest = 0;
  if (const int forced = forced_candidate; forced >= 0) return plan_gemm(shape, sm_count, forced);
  for (const Planned& each : recent) {
    if (each.shape == shape && each.sm_count == sm_count) return each.plan;
  }
  return (recent[oldest++ % recent.size()] = {shape, sm_count, plan_gemm(shape, sm_count)}).plan;
}

}  // namespace

Product::Product(Call& call, GemmPolicies policies, const Tensor& x, const char* x_name,
                 const Tensor& w, const char* w_name)
    : gemm{.policies = policies}, call_(call), x_(x), w_(w), x_name_(x_name), w_name_(w_name) {
  call.check(x.dim() >= 1 && x.sizes().back() == w.sizes().back(), x_name, " of shape ", ShapeOf{x},
             " and ", w_name, " of shape ", ShapeOf{w}, " must agree in their last dimension");
  set_sizes(w.dim() == 3 ? w.size(0) : 1, w.size(w.dim() - 2));
}

Product::Product(Call& call, GemmPolicies policies, const Tensor& x, const Int4Weights& w)
    : gemm{.policies = policies}, call_(call), x_(x), w_(w.packed), int4_(&w) {
  set_sizes(1, w_.size(0));
}

void Product::set_sizes(int64_t groups, int64_t n) {
  const int64_t m = leading_size(x_), k = x_.sizes().back();
  check_size(call_, m, "M");
  check_size(call_, k, "K");
  check_size(call_, std::max(groups, int64_t{1}) * n, w_.dim() == 3 ? "G * N" : "N");
  check_size(call_, groups, "G");
  gemm.m = m, gemm.n = n, gemm.k = k, gemm.groups.count = groups;
}

void Product::check_each_row(const Tensor& values, const char* name, int64_t count,
                             const char* of) const {
  call_.check_float(values, name);
  call_.check(values.numel() == count, name, " must have ", count, " elements, one per row of ", of,
              ", but has shape ", ShapeOf{values});
}

RowScales Product::token_scales(const Tensor& scales, const char* name) {
  check_each_row(scales, name, gemm.m, x_name_);
  return {call_.floats(scales)};
}

RowScales Product::channel_scales(const Tensor& scales, const char* name) {
  check_each_row(scales, name, leading_size(w_), w_name_);
  return {call_.floats(scales)};
}

RowScales Product::one_scale(const Tensor& scale, const char* name) {
  return {one_float(call_, scale, name), 0};
}

BlockScales Product::block_scales(const Tensor& scales, const char* name, int rows,
                                  int64_t block_rows, int64_t block_k, bool k_first) {
  const int height = clamp(rows, 1, block_rows), depth = clamp(gemm.k, 1, block_k);
  const int down = ceil_div(rows, height), along = ceil_div(gemm.k, depth);
  call_.check_float(scales, name);
  check_matrix(call_, scales, name, k_first ? along : down, k_first ? down : along);
  check_size(call_, scales.numel(), "the number of scales");
  return {call_.floats(scales), height, depth, k_first ? 1 : along, k_first ? down : 1};
}

void Product::set_bias(const OptionalTensor& bias) {
  if (!bias) return;
  check_each_row(*bias, "bias", leading_size(w_), w_name_);
  bias_ = bias;
  gemm.bias = call_.data(*bias);
  gemm.bias_dtype = to_dtype(bias->scalar_type());
}

std::vector<int64_t> Product::output_shape() const {
  std::vector<int64_t> shape = x_.sizes().vec();
  shape.back() = gemm.n;
  return shape;
}

Tensor Product::run(bool flat) {
  const Tensor out = flat ? call_.empty({gemm.m, gemm.n}, ScalarType::BFloat16)
                          : call_.empty(output_shape(), ScalarType::BFloat16);
  write(out);
  return out;
}

void Product::run_into(const Tensor& output) {
  call_.check_dtype(output, "output", {ScalarType::BFloat16});
  call_.check(output.sizes().equals(output_shape()) || output.sizes().equals({gemm.m, gemm.n}),
              "output of shape ", ShapeOf{output}, " does not fit ", x_name_, " of shape ",
              ShapeOf{x_}, " and N = ", gemm.n);
  // The CPU allocates for each group, and lack of memory must not leave only some of them written.
  if (output.is_contiguous() && (call_.on_gpu() || gemm.groups.count <= 1)) return write(output);
  call_.copy(output, torch::stable::view(run(), output.sizes()));
}

const char* Product::why_not_on_hopper() const {
  static const bool forced = env_flag("OPRACK_FORCE_GEMM_FALLBACK");
  constexpr int kLongestInt8Sum = INT32_MAX / (128 * 128);
  const Gemm& g = gemm;
  if (forced) return "OPRACK_FORCE_GEMM_FALLBACK is set";
  if (call_.gpu().arch != 90) return "the tensor core kernels need an sm_90 GPU";
  if (!kWithSm90a) return "this wheel was built without 9.0a";
  if (x_.scalar_type() == ScalarType::Float8_e5m2 || w_.scalar_type() == ScalarType::Float8_e5m2) {
    return "the tensor core kernels take no float8_e5m2";
  }
  if (g.policies.operands.x == Element::kInt8 && g.k > kLongestInt8Sum)
    return "K could overflow an int32 sum";
  if (std::max({int64_t{g.m}, leading_size(w_), g.k * int64_t(x_.element_size())}) >
      INT32_MAX - 1024) {
    return "a size is too near 2^31";
  }
  if (int4_ && !is_shiftable(int4_->group_size, 32, g.k)) {
    return "the group size is neither K nor a power of two from 32 on";
  }
  if (g.policies.scales_blocks() && !is_shiftable(g.x_blocks.depth, 128, g.k)) {
    return "block_k is neither K nor a power of two from 128 on";
  }
  if (g.policies.scales_blocks() && g.w_blocks.rows < g.n && g.w_blocks.rows % 128) {
    return "block_n is neither N nor a multiple of 128";
  }
  return nullptr;
}

template <typename Device>
void Product::run_on_hopper(const Device& gpu) {
  if constexpr (kWithSm90a) {
    gemm.x = aligned_rows(call_, x_);
    gemm.x.width *= x_.element_size();
    gemm.x.stride *= x_.element_size();
    gemm.w = aligned_rows(call_, w_);
    gemm.w.width *= w_.element_size();
    gemm.w.stride *= w_.element_size();
    if (int4_) gemm.int4 = int4_->groups([&](const Tensor& t) { return aligned_rows(call_, t); });
    if (gemm.policies == kBf16Int4 && gemm.int4.dtype == DType::kBFloat16 && forced_candidate < 0) {
      const auto plan = plan_skinny_gemm(gemm.m, gemm.n, gemm.k, gpu.sm_count);
      if (plan) return launch_skinny_gemm(gpu, gemm, *plan);
    }
    const GemmShape shape{gemm.policies,
                          gemm.m,
                          gemm.n,
                          gemm.k,
                          gemm.groups.count,
                          gemm.groups.sizes.data != nullptr,
                          gemm.output_is_aligned()};
    const GemmPlan plan = remembered_plan(shape, gpu.sm_count);
    if (!plan.ping_pong) return launch_gemm(gpu, gemm, plan);
    if (bias_) gemm.bias = call_.floats(*bias_);
    launch_ping_pong(gpu, gemm);
  }
}

void Product::write(const Tensor& out) {
  if (gemm.m == 0 || gemm.n == 0) return;
  gemm.out = out.mutable_data_ptr();
  call_.run([&] { dequantize_and_multiply(out); },
            [&](const auto& gpu) {
              if (gemm.k == 0 || gemm.groups.count == 0) return dequantize_and_multiply(out);
              const char* reason = why_not_on_hopper();
              if (reason == nullptr) return run_on_hopper(gpu);
              static std::once_flag once;
              std::call_once(once, [&] {
                warn(std::string("a GEMM is using the slow dequantize and matmul path: ") + reason);
              });
              dequantize_and_multiply(out);
            });
}

}  // namespace oprack

// For benchmarks/tune.py, through ctypes: later GEMMs run this candidate of their planner, or with
// -1 its choice.
extern "C" __attribute__((visibility("default"))) void oprack_force_gemm_candidate(int number) {
  oprack::forced_candidate = number;
}
