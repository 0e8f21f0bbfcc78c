#include "gemm/fallback.h"

#include "oprack/launch.cuh"

namespace oprack {
namespace {

template <typename Step>
struct AtElement {
  Step step;
  int width;

  __device__ void operator()(int64_t i) const { step(i / width, i % width); }
};

}  // namespace

template <typename Step>
void launch_step(const Gpu& gpu, int rows, int width, const Step& step) {
  launch_each(gpu, int64_t{rows} * width, AtElement<Step>{step, width});
}

template void launch_step(const Gpu&, int, int, const ApplyBlockScales&);
template void launch_step(const Gpu&, int, int, const FindGroupStarts&);
template void launch_step(const Gpu&, int, int, const FinishProduct&);

}  // namespace oprack
