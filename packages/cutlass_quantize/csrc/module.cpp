#include "oprack/module.h"

#include <pybind11/stl.h>

#include "gemm/gemm_plan.h"
#include "gemm/grouped/grouped_plan.h"
#include "gemm/portable/portable_plan.h"
#include "gemm/slabs/slabs_plan.h"
#include "quantize/tiles_plan.h"

namespace py = pybind11;
using namespace py::literals;

namespace {

using namespace oprack;

constexpr std::pair<const char*, GemmPolicies> kKinds[] = {
    {"fp8", kFp8},   {"fp8_precise", kFp8Precise}, {"fp8_blocks", kFp8Blocks},
    {"int8", kInt8}, {"bf16_int4", kBf16Int4},     {"fp8_int4", kFp8Int4},
    {"bf16", kBf16}};

std::string name_of(const Tile& tile) {
  const auto* kind =
      std::ranges::find(kKinds, tile.policies, [](auto each) { return each.second; });
  return kind->first + ("_" + std::to_string(tile.channels)) + "x" + std::to_string(tile.tokens);
}

GemmShape shape_of(const std::string& kind, int64_t m, int64_t n, int64_t k, int64_t groups,
                   bool uneven, int sm_count) {
  if (std::min({m, n, k, groups, int64_t{sm_count} - 1}) < 1) {
    throw py::value_error("sizes must be positive, and sm_count at least 2");
  }
  for (const auto& [name, policies] : kKinds) {
    if (kind == name) return {policies, m, n, k, groups, uneven, n % 8 == 0};
  }
  throw py::value_error("there is no GEMM of the kind " + kind);
}

py::dict describe(const GemmPlan& plan) {
  constexpr const char* kShared[] = {"nothing", "tokens", "weights"};
  return py::dict("kernel"_a = plan.ping_pong ? "ping_pong" : name_of(plan.tile),
                  "channels"_a = plan.tile.channels, "tokens"_a = plan.tile.tokens,
                  "swaps_ab"_a = plan.tile.swaps_ab(), "share"_a = kShared[int(plan.share)],
                  "split"_a = plan.split, "resident"_a = plan.resident, "blocks"_a = plan.blocks);
}

// Calls `body(name, value)` for each cost, in the order of the struct.
template <typename Body>
void each_cost(GemmCosts& costs, const Body& body) {
  body("memory_bytes_per_ns", costs.memory_bytes_per_ns);
  body("lone_sm_bytes_per_ns", costs.lone_sm_bytes_per_ns);
  body("epilogue_ns", costs.epilogue_ns);
  body("epilogue_ns_per_output", costs.epilogue_ns_per_output);
  body("join_ns_per_part", costs.join_ns_per_part);
  body("join_ns_per_output", costs.join_ns_per_output);
  body("late_start_ns", costs.late_start_ns);
  body("two_resident", costs.two_resident);
  body("ping_pong_ns", costs.ping_pong_ns);
  body("streaming_ping_pong_ns", costs.streaming_ping_pong_ns);
  body("ping_pong_end_ns", costs.ping_pong_end_ns);
  body("zero_row_ns", costs.zero_row_ns);
  for (int i = 0; i < kTileCount; ++i) body(name_of(kTiles[i]), costs.tile_ns[i]);
}

void bind_gemm_planner(py::module_& m) {
  m.def("gemm_costs", [] {
    GemmCosts costs = kTunedCosts;
    py::dict values;
    each_cost(costs, [&](const std::string& name, double value) { values[name.c_str()] = value; });
    return values;
  });
  m.def(
      "plan_gemm",
      [](const std::string& kind, int64_t m, int64_t n, int64_t k, int64_t groups, bool uneven,
         int sm_count) {
        return describe(plan_gemm(shape_of(kind, m, n, k, groups, uneven, sm_count), sm_count));
      },
      "kind"_a, "m"_a, "n"_a, "k"_a, "groups"_a = 1, "uneven"_a = false, "sm_count"_a = 132);
  m.def(
      "gemm_candidates",
      [](const std::string& kind, int64_t m, int64_t n, int64_t k, int64_t groups, bool uneven,
         int sm_count) {
        py::list plans;
        const auto keep = [&](const GemmPlan& plan, double) { plans.append(describe(plan)); };
        GemmCandidates(shape_of(kind, m, n, k, groups, uneven, sm_count), sm_count, kTunedCosts,
                       keep)
            .list();
        return plans;
      },
      "kind"_a, "m"_a, "n"_a, "k"_a, "groups"_a = 1, "uneven"_a = false, "sm_count"_a = 132);
  // The estimated nanoseconds of all candidates of all the shapes, end to end.
  using Shape = std::tuple<std::string, int64_t, int64_t, int64_t, int64_t, bool>;
  m.def(
      "estimate_gemms",
      [](const std::vector<Shape>& shapes, int sm_count, const py::dict& values) {
        GemmCosts costs{};
        each_cost(costs, [&](const std::string& name, double& value) {
          value = values[name.c_str()].cast<double>();
        });
        std::vector<double> times;
        const auto keep = [&](const GemmPlan&, double ns) { times.push_back(ns); };
        for (const auto& [kind, m, n, k, groups, uneven] : shapes) {
          GemmCandidates(shape_of(kind, m, n, k, groups, uneven, sm_count), sm_count, costs, keep)
              .list();
        }
        return times;
      },
      "shapes"_a, "sm_count"_a, "costs"_a);
}

void bind_other_planners(py::module_& m) {
  // With their estimated times, of which the least is chosen.
  m.def(
      "portable_candidates",
      [](const std::string& kind, int64_t m, int64_t n, int64_t k, int64_t groups, bool uneven,
         bool gated, bool rare, int sm_count, int shared_bytes, bool has_clusters) {
        py::list plans;
        const auto keep = [&](const portable::Plan& plan, double ns) {
          const portable::Tile& tile = plan.tile;
          plans.append(py::dict("channels"_a = tile.channels, "tokens"_a = tile.tokens,
                                "split"_a = plan.split, "blocks"_a = plan.blocks,
                                "shared_bytes"_a = plan.shared_bytes, "ns"_a = ns));
        };
        portable::list_plans({shape_of(kind, m, n, k, groups, uneven, sm_count), gated, rare},
                             {sm_count, shared_bytes, has_clusters}, keep);
        return plans;
      },
      "kind"_a, "m"_a, "n"_a, "k"_a, "groups"_a = 1, "uneven"_a = false, "gated"_a = false,
      "rare"_a = false, "sm_count"_a = 132, "shared_bytes"_a = 227 << 10, "has_clusters"_a = true);
  m.def(
      "plan_slabs",
      [](const std::string& kind, int64_t m, int64_t n, int64_t k, int arch, int sm_count,
         bool direct) -> py::object {
        const auto plan =
            plan_slabs(shape_of(kind, m, n, k, 1, false, sm_count), arch, sm_count, direct);
        if (!plan) return py::none();
        return py::dict("tokens"_a = plan->tokens, "channels"_a = plan->channels,
                        "bytes"_a = plan->x_bytes + plan->w_bytes + plan->product_bytes);
      },
      "kind"_a, "m"_a, "n"_a, "k"_a, "arch"_a = 90, "sm_count"_a = 132, "direct"_a = false);
  m.def(
      "grouped_kernel_pays",
      [](int64_t m, int64_t n, int64_t groups, int sm_count) {
        return grouped::pays(shape_of("bf16", m, n, 1, groups, true, sm_count), sm_count);
      },
      "m"_a, "n"_a, "groups"_a, "sm_count"_a = 132);
}

}  // namespace

PYBIND11_MODULE(_native, m) {
  oprack::bind_build_facts(m);
  m.def(
      "plan_quantize",
      [](int64_t rows, int64_t vectors_per_row, int sm_count) {
        const auto plan = oprack::plan_quantize(rows, vectors_per_row, sm_count);
        return py::dict("threads_per_row"_a = plan.threads_per_row, "held"_a = plan.held,
                        "threads"_a = plan.threads);
      },
      "rows"_a, "vectors_per_row"_a, "sm_count"_a = 132);

  bind_gemm_planner(m);
  bind_other_planners(m);
}
