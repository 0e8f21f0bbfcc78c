// The fused backward: sum each row's gradients in a fixed order, then update the row once.
#pragma once

#include "backward/backward.h"
#include "backward/update_plan.h"
#include "optimizers/optimizers.h"
#include "sort/sort.h"
#include "tables/rounding.h"

namespace oprack {

// A row that is about to be updated.
struct alignas(16) Target : RowAddresses {
  uint32_t noise;
  float inverse_width;

  template <typename Optimizer>
  OPRACK_HOST_DEVICE float* row_state() const {
    return reinterpret_cast<float*>(Optimizer::kFirst == State::kPerRow ? first : second);
  }
};

struct Update : Backward {
  int optimizer;
  ErrorSink not_finite;

  // Says that the row of a sorted lookup was left as it was.
  OPRACK_HOST_DEVICE void report_not_finite(const SortedLookups& sorted, int64_t i) const {
    if (hyperparameters->overflowed) return;
    const uint32_t feature = batch.feature_of(batch.slice_of(sorted.bag_of(sorted.tag(i))));
    not_finite.report(sorted.row(i) - tables.features[feature].first_row, 0, 0,
                      tables.label_of(feature));
  }

  template <typename Rows>
  bool vectorizable(const Rows& rows) const {
    return tables.width_divisor % 4 == 0 && rows.state_is_aligned();
  }
};

// `dtype` is that of `rows`.
template <typename Optimizer, typename Rows>
OPRACK_HOST_DEVICE Target target_of(const Rows& rows, const Feature& feature, int64_t row,
                                    DType dtype, const Step& h) {
  return {rows.template find_for_update<Optimizer::kFirst, Optimizer::kSecond>(feature, row, dtype),
          dtype == DType::kFloat32 ? 0 : row_noise(h.noise, row),
          quotient(1, static_cast<int>(feature.width))};
}

void update_cpu(const Update& update, const RowAccessor& rows, const SortedLookups& sorted,
                const Step& step);
void launch_sweep(const Gpu& gpu, const Update& update, const RowAccessor& rows,
                  const GpuSortedLookups& sorted, const Sweep& sweep);

}  // namespace oprack
