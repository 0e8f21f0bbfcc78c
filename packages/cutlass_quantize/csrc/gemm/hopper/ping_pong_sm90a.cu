// CUTLASS's ping-pong FP8 GEMM. Two warpgroups take alternate tiles, and each hides the other's
// epilogue, which pays where tiles are many and k is short. Like kernel.cuh, it computes w @ x^T.
#define CUTLASS_ENABLE_GDC_FOR_SM90 1  // CUTLASS's counterpart of `enter_kernel`.

// clang-format off: these headers depend on their order.
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

#include "gemm/hopper/ping_pong.h"
#include "oprack/launch.cuh"

namespace oprack {
namespace {

namespace fusion = cutlass::epilogue::fusion;
using cute::_0, cute::_1;
using Input = cutlass::float_e4m3_t;
using Output = cutlass::bfloat16_t;
using TileShape = cute::Shape<cute::_128, cute::_128, cute::_128>;
using ClusterShape = cute::Shape<cute::_2, _1, _1>;

// An alignment of one element lets these be any slice. A stride of false repeats one value.
using PerChannel =
    fusion::Sm90ColBroadcast<0, TileShape, float, float, cute::Stride<bool, _0, _0>, 1>;
using PerToken =
    fusion::Sm90RowBroadcast<0, TileShape, float, float, cute::Stride<_0, bool, _0>, 1>;
template <template <typename> class Function, typename Result, typename... Operands>
using Apply = fusion::Sm90EVT<
    fusion::Sm90Compute<Function, Result, float, cutlass::FloatRoundStyle::round_to_nearest>,
    Operands...>;
using TokenScaled = Apply<cutlass::multiplies, float, PerToken, fusion::Sm90AccFetch>;
using Scaled =
    Apply<cutlass::homogeneous_multiply_add, Output, PerChannel, TokenScaled, PerChannel>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float, void,
    cutlass::layout::ColumnMajor, 8, Output, cutlass::layout::ColumnMajor, 8,
    cutlass::epilogue::TmaWarpSpecialized, Scaled>::CollectiveOp;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Input, cutlass::layout::RowMajor, 16,
    Input, cutlass::layout::ColumnMajor, 16, float, TileShape, ClusterShape,
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum>::CollectiveOp;

}  // namespace

// A named subclass keeps the kernel's symbol short and readable in profiles.
struct PingPongKernel
    : cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue> {};

// `can_implement` is not asked: it wants aligned extents, where TMA needs only aligned strides.
void launch_ping_pong(const Gpu& gpu, const Gemm& p) {
  using Device = cutlass::gemm::device::GemmUniversalAdapter<PingPongKernel>;
  Device::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = {p.n, p.m, p.k, 1};
  arguments.mainloop.ptr_A = static_cast<const Input*>(p.w.data);
  arguments.mainloop.dA = {p.w.stride, {}, 0};
  arguments.mainloop.ptr_B = static_cast<const Input*>(p.x.data);
  arguments.mainloop.dB = {p.x.stride, {}, 0};
  arguments.epilogue.thread = {{p.w_scale.data, p.alpha, {p.w_scale.step != 0, {}, {}}},
                               {{p.x_scale.data, 1, {{}, p.x_scale.step != 0, {}}}, {}, {}},
                               {static_cast<const float*>(p.bias), 0, {true, {}, {}}},
                               {}};
  arguments.epilogue.ptr_D = static_cast<Output*>(p.out);
  arguments.epilogue.dD = {{}, p.n, 0};
  arguments.hw_info.device_id = gpu.device;
  arguments.hw_info.sm_count = gpu.sm_count;
  // CUTLASS would go through all channels for each tile of tokens. Bands of channels are up to 7%
  // quicker, but it pads both sides to whole bands.
  if (p.m > p.n && p.n >= 4096 && p.m % 1024 == 0 && p.n % 1024 == 0) {
    arguments.scheduler.raster_order = decltype(arguments.scheduler.raster_order)::AlongN;
    arguments.scheduler.max_swizzle_size = 4;
  } else if (p.m >= 4096 && p.n >= 8192 && p.m % 256 == 0 && p.n % 256 == 0) {
    arguments.scheduler.max_swizzle_size = 2;
  }

  const cutlass::Status status =
      Device().run(arguments, nullptr, stream_of(gpu), nullptr, gpu.overlap_launches);
  check_cuda(cudaGetLastError());
  if (status != cutlass::Status::kSuccess) {
    throw std::runtime_error(std::string("CUTLASS: ") + cutlassGetStatusString(status));
  }
}

}  // namespace oprack
