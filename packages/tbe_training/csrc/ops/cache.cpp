// The ops that fill and flush the cache.
#include "cache/cache_cpu.h"
#include "ops/arguments.h"

namespace oprack {
namespace {

TransferPlan transfer_plan(const Cache& cache, int64_t width_divisor, int64_t max_width,
                           int64_t most_rows, int blocks) {
  const int bytes = cache.families[0].value_bytes;
  int piece_bytes = widest_access(width_divisor * bytes);
  for (const CachedFamily& family : cache.families) {
    piece_bytes = widest_access(piece_bytes, family.stored, family.cached);
  }
  return plan_transfer(piece_bytes, max_width, bytes, most_rows, blocks);
}

struct FillArguments : ArgumentGroup {
  bool prefetches = next<bool>();
};

void fill(const TableArguments& tables, const BatchArguments& batch, const CacheArguments& cache,
          const FillArguments& options) {
  Call call(kModule, tables.weights);
  const Inputs in(call, tables, batch, cache);
  Fill p{*in.cache, in.tables, in.batch, options.prefetches};
  const int64_t most = p.most_misses();
  if (most == 0) return;
  call.check(most <= UINT32_MAX, "cached tables cannot take ", most, " ids; split the batch");
  p.counts = reinterpret_cast<FillCounts*>(
      call.scratch<char>(sizeof(FillCounts) + most * (sizeof(Transfer) + 2 * sizeof(uint32_t))));
  p.misses = reinterpret_cast<Transfer*>(p.counts + 1);
  p.leaving_misses = reinterpret_cast<uint32_t*>(p.misses + most);
  p.arriving_lines = p.leaving_misses + most;
  const TransferPlan plan =
      transfer_plan(p.cache, in.tables.width_divisor, in.tables.max_width, most, kFillBlocks);
  call.run([&] { fill_cpu(p, plan); }, [&](const auto& gpu) { launch_fill(gpu, p, plan); });
}

struct FlushArguments : ArgumentGroup {
  int64_t width_divisor = next<int64_t>();
  int64_t max_width = next<int64_t>();
  int64_t begin = next<int64_t>();
  int64_t end = next<int64_t>();
  bool evicts = next<bool>();
};

void flush(const CacheArguments& cache, const FlushArguments& options) {
  Call call(kModule, cache.cached_weights);
  const Flush p{checked_cache(call, cache), {options.begin, options.end}, options.evicts};
  const int blocks = std::max(call.gpu().sm_count, 1);  // It mostly searches.
  const TransferPlan plan =
      transfer_plan(p.cache, options.width_divisor, options.max_width, p.cache.lines, blocks);
  call.run([&] { flush_cpu(p, plan); }, [&](const auto& gpu) { launch_flush(gpu, p, plan); });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("_tbe_fill_cache(" TABLES_SCHEMA ", " BATCH_SCHEMA ", " CACHE_SCHEMA
        ", bool prefetches) -> ()");
  m.def("_tbe_flush_cache(" CACHE_SCHEMA
        ", int width_divisor, int max_width, int begin, int end, bool evicts) -> ()");
}
OPRACK_IMPL_GROUPS("_tbe_fill_cache", fill)
OPRACK_IMPL_GROUPS("_tbe_flush_cache", flush)

}  // namespace oprack
