#include "cache/fill.h"
#include "cache/flush.h"
#include "oprack/launch.cuh"

namespace oprack {
namespace {

auto each_on(const Gpu& gpu) {
  return [&gpu](int64_t count, const auto& job) { launch_each(gpu, count, job, kCacheThreads); };
}

}  // namespace

void launch_fill(const Gpu& gpu, const Fill& p, const TransferPlan& plan) {
  fill_cache(p, plan, each_on(gpu));
}

void launch_flush(const Gpu& gpu, const Flush& p, const TransferPlan& plan) {
  flush_cache(p, plan, each_on(gpu));
}

}  // namespace oprack
