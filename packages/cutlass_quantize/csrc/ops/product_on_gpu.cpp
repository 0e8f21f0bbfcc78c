// A GEMM on a GPU: which of the kernels runs it, and what they are given.
#include "gemm/gemm_plan.h"
#include "gemm/grouped/grouped.h"
#include "gemm/grouped/grouped_plan.h"
#include "gemm/hopper/launch.h"
#include "gemm/hopper/ping_pong.h"
#include "gemm/portable/launch.h"
#include "gemm/portable/portable_plan.h"
#include "gemm/slabs/slabs.h"
#include "gemm/slabs/slabs_plan.h"
#include "ops/aten.h"
#include "ops/hopper.h"
#include "ops/product.h"

namespace oprack {
namespace {

std::atomic<int> forced_candidate = -1;

// Whether a column's scale can be found with a shift.
bool is_shiftable(int columns, int least, int k) {
  return columns >= k || (columns >= least && std::has_single_bit(unsigned(columns)));
}

// Whether only the general tiles of the portable kernel know these types and scales.
bool is_unusual(const Gemm& p) {
  constexpr int kLongestInt8Sum = INT32_MAX / (128 * 128);
  return p.x_is_e5m2 || p.w_is_e5m2 || (p.policies == kInt8 && p.k > kLongestInt8Sum) ||
         !is_shiftable(p.scaled_columns(), p.policies.upconverts() ? 32 : 128, p.k);
}

bool fits_tiled_kernel(const Gemm& p) {
  const int64_t largest = std::max({int64_t{p.m}, int64_t{p.groups.count} * p.n, 2 * int64_t{p.k}});
  const bool odd_blocks =
      p.policies.scales_blocks() && p.w_blocks.rows < p.n && p.w_blocks.rows % 128;
  return !is_unusual(p) && !odd_blocks && p.k > 0 && p.groups.count > 0 &&
         largest <= INT32_MAX - 1024;
}

// Planning takes nearly as long as a launch, and a model repeats a few shapes.
template <typename Request, typename Card>
auto remembered_plan(const Request& request, const Card& card) {
  struct Planned {
    Request request;
    Card card;
    decltype(plan_gemm(request, card)) plan;
  };
  thread_local std::array<Planned, 16> recent{};
  thread_local size_t oldest = 0;
  if (const int forced = forced_candidate; forced >= 0) return plan_gemm(request, card, forced);
  for (const Planned& each : recent) {
    if (each.request == request && each.card == card) return each.plan;
  }
  return (recent[oldest++ % recent.size()] = {request, card, plan_gemm(request, card)}).plan;
}

// The quick kernels want aligned rows that do not overlap, even if there is only one. Others are
// copied, while that takes no more than `room`.
Matrix aligned_rows(Call& call, const Tensor& tensor, int64_t& room) {
  const int64_t bytes = tensor.element_size();
  Matrix rows = call.matrix(tensor);
  const int64_t stride = round_up(rows.width, kVectorBytes / bytes);
  const bool aligned = aligned_to(kVectorBytes, rows.data, rows.stride * bytes);
  if ((aligned && rows.stride >= rows.width) || rows.rows * stride * bytes > room) return rows;
  room -= rows.rows * stride * bytes;
  Tensor padded = call.empty({rows.rows, stride}, tensor.scalar_type());
  call.copy(torch::stable::view(torch::stable::narrow(padded, 1, 0, rows.width), tensor.sizes()),
            tensor);
  return {call.data(padded), rows.rows, rows.width, stride};
}

Matrix in_bytes(const Matrix& matrix, int64_t element_bytes) {
  return {matrix.data, matrix.rows, matrix.width * element_bytes, matrix.stride * element_bytes};
}

Matrix some_rows(const Matrix& bytes, Range rows) {
  return {bytes.row<uint8_t>(rows.begin), rows.size(), bytes.width, bytes.stride};
}

GemmShape shape_of(const Gemm& p) {
  return {p.policies,           p.m, p.n, p.k, p.groups.count, p.groups.sizes.data != nullptr,
          p.output_is_aligned()};
}

bool needs_general_tile(const Gemm& p) {
  const Int4Groups& g = p.int4;
  const bool staged_groups = p.policies == kBf16Int4 && g.dtype == DType::kBFloat16 &&
                             aligned_to(kVectorBytes, g.scales.data, g.zeros.data,
                                        2 * g.scales.stride, 2 * g.zeros.stride);
  const bool splits_vectors = p.activated_width() % 8 != 0;  // Of scales.
  return is_unusual(p) || !p.operands_are_aligned() ||
         (p.policies.upconverts() && (!staged_groups || splits_vectors));
}

}  // namespace

void Product::choose_kernel() {
  if (kernel_) return;
  const Gpu& gpu = call_.gpu();
  const bool hopper = has_hopper_kernels(gpu.arch),
             tiled = hopper && !of_experts && fits_tiled_kernel(gemm);
  int64_t room = tiled ? INT64_MAX : kMostExtraBytes;
  const auto aligned = [&](const Tensor& tensor) { return aligned_rows(call_, tensor, room); };
  gemm.x = in_bytes(aligned(x_), x_.element_size());
  gemm.w = in_bytes(aligned(w_), w_.element_size());
  if (int4_) gemm.int4 = int4_->groups(aligned);

  const GemmShape shape = shape_of(gemm);
  if (tiled) {
    // Upconverting in the registers of mma.sync is quicker while the weights' bytes set the time.
    const bool few = int4_ && gemm.m <= 16 && !needs_general_tile(gemm);
    kernel_ = few ? Kernel::kPortable : Kernel::kTiled;
  } else if (hopper && of_experts && grouped::takes(gemm) && grouped::pays(shape, gpu.sm_count)) {
    kernel_ = Kernel::kGrouped;
  } else if (room == kMostExtraBytes && gemm.operands_are_aligned() &&
             plan_slabs(shape, gpu.arch, gpu.sm_count, is_direct())) {
    kernel_ = Kernel::kSlabs;
  } else {
    kernel_ = Kernel::kPortable;
  }
}

bool Product::can_quantize_activation() {
  if (!call_.on_gpu() || !gemm.policies.scales_blocks() || gemm.groups.count == 0) return false;
  choose_kernel();
  return kernel_ == Kernel::kGrouped;
}

template <typename Device>
void Product::run_on_hopper(const Device& gpu) {
  if constexpr (kWithSm90a) {
    if (kernel_ == Kernel::kGrouped) return grouped::launch_gemm(gpu, gemm);
    const GemmPlan plan = remembered_plan(shape_of(gemm), gpu.sm_count);
    if (!plan.ping_pong) return launch_gemm(gpu, gemm, plan);
    if (bias_) gemm.bias = call_.floats(*bias_);
    launch_ping_pong(gpu, gemm);
  }
}

// Whether cuBLAS can write the output. Otherwise a product stays fp32 until it has been scaled.
bool Product::is_direct() const { return !gemm.bias && (int4_ || may_scale_operands); }

template <typename Device>
void Product::run_in_slabs(const Device& gpu) {
  namespace stable = torch::stable;
  const Gemm& p = gemm;
  const SlabPlan plan = *plan_slabs(shape_of(p), gpu.arch, gpu.sm_count, is_direct());
  const Tensor x_room = call_.empty({plan.x_bytes / 2}, ScalarType::BFloat16);
  const Tensor w_room = call_.empty({plan.w_bytes / 2}, ScalarType::BFloat16);
  const Tensor product_room = call_.empty({plan.product_bytes / 4}, ScalarType::Float);
  const bool direct = is_direct();
  const auto scales = [&](const RowScales& all, Range rows) {
    return direct ? all.from(rows.begin) : RowScales{};
  };
  Tensor out = stable::view(*out_, {p.m, p.n});
  const bool has_rows = !int4_ || x_.dim() == 2;
  Tensor all_x = has_rows ? x_ : stable::view(call_.contiguous(x_), {p.m, p.k});
  for (int64_t top = 0; top < p.m; top += plan.tokens) {
    const Range tokens{top, std::min<int64_t>(top + plan.tokens, p.m)};
    const Tensor x = int4_ ? stable::narrow(all_x, 0, top, tokens.size())
                           : Call::start_of(x_room, {tokens.size(), p.k});
    if (!int4_)
      launch_upconvert_fp8(gpu, some_rows(p.x, tokens), p.x_is_e5m2, scales(p.x_scale, tokens),
                           x.mutable_data_ptr());
    for (int64_t left = 0; left < p.n; left += plan.channels) {
      const Range channels{left, std::min<int64_t>(left + plan.channels, p.n)};
      const Tensor w = Call::start_of(w_room, {channels.size(), p.k});
      if (int4_) {
        int4_->dequantize(call_, w, 0, left);
      } else {
        launch_upconvert_fp8(gpu, some_rows(p.w, channels), p.w_is_e5m2,
                             scales(p.w_scale, channels), w.mutable_data_ptr());
      }
      if (direct) {
        Tensor rows = stable::narrow(out, 0, top, tokens.size());
        call_aten("aten::mm", "out", x, stable::transpose(w, 0, 1),
                  stable::narrow(rows, 1, left, channels.size()));
        continue;
      }
      const Tensor product = Call::start_of(product_room, {tokens.size(), channels.size()});
      call_aten("aten::mm", "dtype_out", x, stable::transpose(w, 0, 1), ScalarType::Float, product);
      launch_finish_slab(gpu, p, product.const_data_ptr<float>(), tokens, channels);
    }
  }
}

void Product::write() {
  if (gemm.m == 0 || gemm.n == 0) return;
  call_.run([&] { run_on_host(); },
            [&](const auto& gpu) {
              if (gemm.groups.count == 0) {  // Which a kernel would take for even groups.
                gemm.groups.sizes.data = call_.scratch<int32_t>(1);
              }
              choose_kernel();
              if (kernel_ == Kernel::kSlabs) return run_in_slabs(gpu);
              if (kernel_ != Kernel::kPortable) return run_on_hopper(gpu);
              const portable::Request request{shape_of(gemm), gemm.gated(),
                                              needs_general_tile(gemm)};
              const portable::Card card{gpu.sm_count, gpu.shared_bytes, gpu.code_arch >= 90};
              portable::launch_gemm(gpu, gemm, remembered_plan(request, card));
            });
}

}  // namespace oprack

// For `oprack doctor`, through ctypes.
extern "C" __attribute__((visibility("default"))) int oprack_has_hopper_kernels(int arch) {
  return oprack::has_hopper_kernels(arch);
}

// For benchmarks/tune.py, through ctypes: later GEMMs run this candidate of their planner, or with
// -1 its choice.
extern "C" __attribute__((visibility("default"))) void oprack_force_gemm_candidate(int number) {
  oprack::forced_candidate = number;
}
