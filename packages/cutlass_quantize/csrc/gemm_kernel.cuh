// The rowwise-scaled FP8 GEMM for Hopper, assembled from CUTLASS's collectives.
//
// It computes the transposed product w @ x^T into a column-major view of the output. Weights then
// fill the 64 rows that wgmma demands, and tokens take the side that can be as narrow as 8.
#pragma once

#define CUTLASS_ENABLE_GDC_FOR_SM90 1  // CUTLASS's counterpart of `enter_kernel`.

// clang-format off: these headers depend on their order.
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

#include "gemm_problem.h"
#include "oprack/launch.cuh"

namespace oprack {

template <typename MainloopSchedule, typename EpilogueSchedule>
struct Schedule {
  using Mainloop = MainloopSchedule;
  using Epilogue = EpilogueSchedule;
};

// One tile per block.
using Plain = Schedule<cutlass::gemm::KernelTmaWarpSpecializedFP8FastAccum,
                       cutlass::epilogue::TmaWarpSpecialized>;
// Two warpgroups on alternate tiles, each hiding the other's epilogue.
using PingPong = Schedule<cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum,
                          cutlass::epilogue::TmaWarpSpecialized>;
// Two warpgroups on one tile, which can be twice as large.
using Cooperative = Schedule<cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8FastAccum,
                             cutlass::epilogue::TmaWarpSpecializedCooperative>;
// These move partial sums from the tensor cores into fp32 registers every 128 products.
using PlainPrecise =
    Schedule<cutlass::gemm::KernelTmaWarpSpecialized, cutlass::epilogue::TmaWarpSpecialized>;
using CooperativePrecise = Schedule<cutlass::gemm::KernelTmaWarpSpecializedCooperative,
                                    cutlass::epilogue::TmaWarpSpecializedCooperative>;

template <int kChannels, int kTokens, int kDepth, int kClusterChannels, int kClusterTokens,
          typename Schedules>
struct RowwiseGemm {
  using Input = cutlass::float_e4m3_t;
  using Output = cutlass::bfloat16_t;
  using Tile = cute::Shape<cute::Int<kChannels>, cute::Int<kTokens>, cute::Int<kDepth>>;
  using Cluster = cute::Shape<cute::Int<kClusterChannels>, cute::Int<kClusterTokens>, cute::_1>;

  // An alignment of one element lets scales and bias be any slice of any length.
  using PerChannel =
      cutlass::epilogue::fusion::Sm90ColBroadcast<0, Tile, float, float,
                                                  cute::Stride<cute::_1, cute::_0, cute::_0>, 1>;
  using PerToken =
      cutlass::epilogue::fusion::Sm90RowBroadcast<0, Tile, float, float,
                                                  cute::Stride<cute::_0, cute::_1, cute::_0>, 1>;
  template <template <typename> class Function, typename Result, typename... Operands>
  using Apply = cutlass::epilogue::fusion::Sm90EVT<
      cutlass::epilogue::fusion::Sm90Compute<Function, Result, float,
                                             cutlass::FloatRoundStyle::round_to_nearest>,
      Operands...>;
  using TokenScaled =
      Apply<cutlass::multiplies, float, PerToken, cutlass::epilogue::fusion::Sm90AccFetch>;
  using Scaled =
      Apply<cutlass::homogeneous_multiply_add, Output, PerChannel, TokenScaled, PerChannel>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void,
      cutlass::layout::ColumnMajor, 8, Output, cutlass::layout::ColumnMajor, 8,
      typename Schedules::Epilogue, Scaled>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Input, cutlass::layout::RowMajor, 16,
      Input, cutlass::layout::ColumnMajor, 16, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Schedules::Mainloop>::CollectiveOp;
  // A named subclass keeps the kernel's symbol short and readable in profiles.
  struct Kernel
      : cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue> {
  };
  using Device = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  // `can_implement` is not asked: it wants aligned extents, where TMA needs only aligned strides.
  static void run(const Gpu& gpu, const GemmProblem& p) {
    typename Device::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {p.n, p.m, p.k, 1};
    arguments.mainloop.ptr_A = static_cast<const Input*>(p.w);
    arguments.mainloop.dA = {p.w_stride, {}, 0};
    arguments.mainloop.ptr_B = static_cast<const Input*>(p.x);
    arguments.mainloop.dB = {p.x_stride, {}, 0};
    arguments.epilogue.thread = {{p.w_scale}, {{p.x_scale}, {}, {}}, {p.bias}, {}};
    arguments.epilogue.ptr_D = static_cast<Output*>(p.out);
    arguments.epilogue.dD = {{}, p.out_stride, 0};
    arguments.hw_info.device_id = gpu.device;
    arguments.hw_info.sm_count = gpu.sm_count;

    Device gemm;
    const cutlass::Status status =
        gemm.run(arguments, nullptr, stream_of(gpu), nullptr, gpu.overlap_launches);
    check_cuda(cudaGetLastError());
    if (status != cutlass::Status::kSuccess) {
      throw std::runtime_error(std::string("CUTLASS: ") + cutlassGetStatusString(status));
    }
  }
};

}  // namespace oprack
