// What the planners know of a GEMM, and what their estimates of its time have in common.
#pragma once

#include <cmath>
#include <functional>

#include "gemm/policies.h"

namespace oprack {

struct GemmShape {
  GemmPolicies policies;
  int64_t m, n, k;  // All positive, but that the portable kernel takes a k of 0.
  int64_t groups = 1;
  bool uneven = false;         // Only the GPU knows the sizes of the groups.
  bool aligned_output = true;  // Its rows start on 16-byte boundaries.

  bool operator==(const GemmShape&) const = default;

  // The tiles down an average group, whose size is taken to vary as a random count does.
  double tiles_down(double rows, int tokens) const {
    const double spread = uneven ? 1.2 * std::sqrt(rows) : 0;
    const auto tiles = [&](double size) { return std::ceil(std::max(size, 1.0) / tokens); };
    return (tiles(rows - spread) + tiles(rows) + tiles(rows + spread)) / 3;
  }

  // The groups that have rows, if each row picks one at random.
  double groups_hit() const {
    return uneven && groups > 0 ? groups * (1 - std::pow(1 - 1.0 / groups, m)) : groups;
  }

  double bytes() const {
    const double w_bytes = double(std::min(groups, m) * n) * k * bits_of(policies.operands.w) / 8;
    return w_bytes + double(m) * k * bits_of(policies.operands.x) / 8 + 2.0 * m * n;
  }
};

// Clusters stay within a GPC, which leaves some SMs over.
constexpr int usable_sms(int sm_count, int cluster) {
  return cluster <= 2 ? sm_count : sm_count - 3 * cluster;
}

// Two kinds of work overlap, though not fully where they take about as long.
inline double overlapped(double one_ns, double other_ns) {
  const auto fourth = [](double x) { return x * x * x * x; };
  return std::sqrt(std::sqrt(fourth(one_ns) + fourth(other_ns)));
}

// Keeps the candidate with the least estimated time, or else the one with the number `forced`.
template <typename Plan>
struct Quickest {
  int forced = -1, number = 0;
  Plan plan{};
  double least_ns = INFINITY;

  void operator()(const Plan& candidate, double ns) {
    if (number++ == forced) ns = 0;
    if (ns < least_ns) plan = candidate, least_ns = ns;
  }
};

}  // namespace oprack
