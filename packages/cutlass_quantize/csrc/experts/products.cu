// A block finds its tile among the experts, and CUTLASS's mma.sync mainloop and epilogue compute
// it. CUTLASS's own grouped kernel would need a launch more to list the experts' shapes.
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm.h>

#include "experts/products.h"
#include "gemm/groups.cuh"
#include "oprack/launch.cuh"

namespace oprack {
namespace {

using Bf16 = cutlass::bfloat16_t;
using cutlass::gemm::GemmCoord;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

constexpr int kTile = 128, kDepth = 32, kThreads = 128;
using Convert =
    cutlass::epilogue::thread::LinearCombination<Bf16, 8, float, float,
                                                 cutlass::epilogue::thread::ScaleType::Nothing>;

// Three stages take 48 KB, so that two blocks fit on an SM of every card.
template <typename LayoutA>
using Parts = typename cutlass::gemm::kernel::DefaultGemm<
    Bf16, LayoutA, 8, Bf16, RowMajor, 8, Bf16, RowMajor, float, cutlass::arch::OpClassTensorOp,
    cutlass::arch::Sm80, cutlass::gemm::GemmShape<kTile, kTile, kDepth>,
    cutlass::gemm::GemmShape<64, 64, kDepth>, cutlass::gemm::GemmShape<16, 8, 16>, Convert,
    cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, /*Stages=*/3,
    /*SplitKSerial=*/false, cutlass::arch::OpMultiplyAdd>::GemmKernel;

template <typename Layout>
__device__ __forceinline__ cutlass::TensorRef<Bf16, Layout> rows_from(const void* first,
                                                                      int64_t row, int64_t stride) {
  return {static_cast<Bf16*>(const_cast<void*>(first)) + row * stride, Layout(stride)};
}

__host__ __device__ __forceinline__ unsigned tiles(unsigned size) {
  return (size + kTile - 1) / kTile;
}

// Computes tile number `unit` of `out = a @ b`.
template <typename LayoutA>
__device__ __forceinline__ void multiply(cutlass::TensorRef<Bf16, LayoutA> a,
                                         cutlass::TensorRef<Bf16, RowMajor> b,
                                         cutlass::TensorRef<Bf16, RowMajor> out, GemmCoord size,
                                         unsigned unit) {
  using Mainloop = typename Parts<LayoutA>::Mma;
  using Epilogue = typename Parts<LayoutA>::Epilogue;
  static_assert(Parts<LayoutA>::kThreadCount == kThreads);
  __shared__ __align__(128) char bytes[sizeof(typename Parts<LayoutA>::SharedStorage)];
  auto& shared = *reinterpret_cast<typename Parts<LayoutA>::SharedStorage*>(bytes);
  const int thread = threadIdx.x, warp = cutlass::canonical_warp_idx_sync(), lane = thread % kWarp;
  const UnitPlace at = place_in_bands(unit, tiles(size.m()), tiles(size.n()), 8);
  const int top = at.down * kTile, left = at.across * kTile;

  typename Mainloop::FragmentC sums;
  sums.clear();
  if (size.k() > 0) {  // The mainloop always fills its stages.
    const typename Mainloop::IteratorA of_a(a.layout(), a.data(), size.mk(), thread, {top, 0});
    const typename Mainloop::IteratorB of_b(b.layout(), b.data(), size.kn(), thread, {0, left});
    Mainloop(shared.main_loop, thread, warp, lane)(ceil_div(size.k(), kDepth), sums, of_a, of_b,
                                                   sums);
  }
  using Output = typename Epilogue::OutputTileIterator;
  const typename Output::Params layout(out.layout());
  const Output to(layout, out.data(), size.mn(), thread, {top, left});
  Epilogue(shared.epilogue, thread, warp, lane)(Convert(Convert::Params()), to, sums);
}

__global__ void __launch_bounds__(kThreads, 2)
    weight_gradient_kernel(const __grid_constant__ WeightGradient p) {
  enter_kernel();
  const int m = p.a.width, n = p.b.width;
  const unsigned each = tiles(m) * tiles(n), expert = blockIdx.x / each;
  const int end = clamp(p.ends[expert], 0, p.a.rows);
  const int first = expert > 0 ? clamp(p.ends[expert - 1], 0, end) : 0;
  multiply(rows_from<ColumnMajor>(p.a.data, first, p.a.stride),
           rows_from<RowMajor>(p.b.data, first, p.b.stride),
           rows_from<RowMajor>(p.out, int64_t{expert} * m, n), {m, n, end - first},
           blockIdx.x % each);
}

__global__ void __launch_bounds__(kThreads, 2)
    input_gradient_kernel(const __grid_constant__ Gemm p) {
  enter_kernel();
  const auto units_of = [&](int rows) { return tiles(rows) * tiles(p.n); };
  GroupUnit found;
  if (!GroupScan<4>().find(p, blockIdx.x, units_of, false, found)) return;
  multiply(rows_from<RowMajor>(p.x.data, found.first_row, p.x.stride / 2),
           rows_from<RowMajor>(p.w.data, int64_t{found.group} * p.k, p.w.stride / 2),
           rows_from<RowMajor>(p.out, found.first_row, p.n), {found.rows, p.n, p.k}, found.unit);
}

}  // namespace

void launch_weight_gradient(const Gpu& gpu, const WeightGradient& p) {
  const int64_t blocks = int64_t{p.experts} * tiles(p.a.width) * tiles(p.b.width);
  launch(gpu, weight_gradient_kernel, blocks, kThreads, p);
}

void launch_input_gradient(const Gpu& gpu, const Gemm& p) {
  // Each group that has rows may end in a part of a tile.
  const int64_t down = int64_t{p.m} / kTile + std::min(p.groups.count, p.m);
  launch(gpu, input_gradient_kernel, down * tiles(p.n), kThreads, p);
}

}  // namespace oprack
