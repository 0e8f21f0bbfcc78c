#include "forward/forward.h"
#include "lookup/long_bags.cuh"
#include "lookup/pooled.cuh"
#include "lookup/sequence.cuh"
#include "tables/row_accessor.cuh"

namespace oprack {

void launch_forward(const Gpu& gpu, const Lookup& p, const RowAccessor& accessor) {
  dispatch_rows(accessor, [&](const auto& rows) {
    if (p.batch.pooling == Pooling::kNone) return launch_sequence_lookup(gpu, p, rows);
    dispatch_reader(rows, p.tables.width_divisor,
                    [&]<typename Reader>() { launch_pooled_lookup<Reader>(gpu, p, rows); });
    launch_long_bags(gpu, p, rows);
  });
}

}  // namespace oprack
