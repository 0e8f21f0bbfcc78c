// The fused backward: sum each row's gradients in a fixed order, then update the row once.
#pragma once

#include <vector>

#include "backward.h"
#include "grouping.h"
#include "lanes.h"
#include "optimizers.h"
#include "rounding.h"

namespace oprack {

// Where a row and its state lie.
struct alignas(16) Target {
  char* weights;
  char *first, *second;  // "momentum1" and "momentum2": a float for the row, or one per column.
  uint32_t noise;
  float inverse_width;

  template <typename Optimizer>
  OPRACK_HOST_DEVICE float* row_state() const {
    return reinterpret_cast<float*>(Optimizer::kFirst == State::kPerRow ? first : second);
  }
};

struct Update : Backward {
  int optimizer;
  Store first, second;
  ErrorSink not_finite;

  // Says that the row of a grouped lookup was left as it was.
  OPRACK_HOST_DEVICE void report_not_finite(const GroupedLookups& grouped, int64_t i) const {
    if (hyperparameters->overflowed) return;
    const uint32_t feature = batch.feature_of(batch.slice_of(grouped.bag_of(grouped.tag(i))));
    not_finite.report(grouped.row(i) - tables.features[feature].first_row, 0, 0,
                      tables.label_of(feature));
  }

  bool vectorizable() const {
    return tables.width_divisor % 4 == 0 && first.aligned() && second.aligned();
  }

  template <typename Optimizer>
  OPRACK_HOST_DEVICE Target target_of(const Feature& feature, int64_t row, DType dtype,
                                      const Step& h) const {
    const int64_t at = feature.first_weight + (row - feature.first_row) * feature.width;
    const auto locate = [&](const Store& store, State kind) {
      return kind == State::kNone     ? nullptr
             : kind == State::kPerRow ? store.near + row * sizeof(float)
                                      : store.at(at);
    };
    return {tables.weights.at(at, dtype), locate(first, Optimizer::kFirst),
            locate(second, Optimizer::kSecond),
            dtype == DType::kFloat32 ? 0 : row_noise(h.noise, row),
            quotient(1, static_cast<int>(feature.width))};
  }
};

// On the GPU, `lanes` threads hold a row in registers, `slots` vectors each, and take a chunk of
// `chunk` lookups. With 0 slots a row is too wide for that, and a block of `lanes` streams it.
struct UpdatePlan {
  int lanes, slots, chunk, tile;
};

inline constexpr int kUpdateThreads = 256;
inline constexpr int kMostTile = 512, kMostStreamedTile = 128;

inline UpdatePlan plan_update(int64_t max_width, bool vectorized, int64_t lookups) {
  constexpr int kMostSlots = 4, kLeastChunk = 4;
  constexpr int64_t kEnoughTiles = 2048;  // Four waves of an H100.
  const int64_t vectors = vectorized ? max_width / 4 : max_width;
  const int64_t even_tile = lookups / kEnoughTiles;
  if (vectors > kWarp * kMostSlots) {
    const int chunk = power_of_two_within(even_tile / 4, kLeastChunk, kMostStreamedTile);
    return {power_of_two_within(vectors / 2, 128, kUpdateThreads), 0, chunk, chunk};
  }
  const int slots =
      vectorized ? power_of_two_within(ceil_div(vectors, kWarp), 1, kMostSlots) : kMostSlots;
  const int lanes = RowLanes(ceil_div(vectors, slots)).lanes, groups = kUpdateThreads / lanes;
  const int most = std::min(kMostTile / groups, kWarp);  // A chunk's flags fit one word.
  const int chunk = power_of_two_within(even_tile / groups, kLeastChunk, most);
  return {lanes, slots, chunk, chunk * groups};
}

// A narrow row would idle most lanes of a kernel for wide ones. So tables of unlike widths are
// swept in turn, by kernels that skip the other rows. Returns the widest of each sweep.
inline std::vector<int64_t> plan_sweeps(const std::vector<int64_t>& rising_widths,
                                        bool vectorized) {
  const auto kind = [&](int64_t width) {
    return std::min(plan_update(width, vectorized, 0).slots, 2);
  };
  std::vector<int64_t> widest;
  for (const int64_t width : rising_widths) {
    if (!widest.empty() && kind(widest.back()) == kind(width)) widest.pop_back();
    widest.push_back(width);
  }
  return widest;
}

struct Sweep {
  Range widths;
  UpdatePlan plan;
  int64_t tiles;
};

// The GPU's work, and the memory for the two partial sums that each tile can leave.
struct UpdateSchedule {
  std::vector<Sweep> sweeps;
  int64_t partial_bytes = 0;

  UpdateSchedule(const Update& p, const std::vector<int64_t>& rising_widths) {
    for (const int64_t widest : plan_sweeps(rising_widths, p.vectorizable())) {
      const UpdatePlan plan = plan_update(widest, p.vectorizable(), p.batch.lookups);
      const int64_t tiles = ceil_div(p.batch.lookups, plan.tile);
      sweeps.push_back({{sweeps.empty() ? 0 : sweeps.back().widths.end, widest + 1}, plan, tiles});
      partial_bytes = std::max<int64_t>(partial_bytes, 2 * tiles * widest * sizeof(float));
    }
  }
};

void update_cpu(const Update& update, const GroupedLookups& grouped, const Step& step);
void launch_sweep(const Gpu& gpu, const Update& update, const GpuGroupedLookups& grouped,
                  const Sweep& sweep);

}  // namespace oprack
