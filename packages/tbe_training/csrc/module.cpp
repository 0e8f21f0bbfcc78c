#include "oprack/module.h"

#include <pybind11/stl.h>

#include "backward/update_plan.h"
#include "lookup/lookup_plan.h"
#include "oprack/simd_cpu.h"
#include "sort/sort_plan.h"

namespace py = pybind11;
using namespace py::literals;

PYBIND11_MODULE(_native, m) {
  oprack::bind_build_facts(m);
  m.def("cpu_isa", [] {
    constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};
    return kNames[static_cast<int>(oprack::cpu_isa())];
  });
  m.def("plan_lookup_depth", &oprack::plan_lookup_depth, "lookups"_a, "bags"_a, "threads"_a,
        "sm_count"_a = 132);
  m.def("plan_longest_bag", &oprack::plan_longest_bag, "lookups"_a, "bags"_a);
  m.def(
      "plan_sort",
      [](int64_t lookups, int64_t features, int64_t max_rows, int64_t total_rows) {
        const auto plan = oprack::plan_sort(lookups, features, max_rows, total_rows);
        return py::dict("passes"_a = plan.passes, "digit_bits"_a = plan.digit_bits);
      },
      "lookups"_a, "features"_a, "max_rows"_a, "total_rows"_a);
  m.def("plan_sweeps", &oprack::plan_sweeps, "rising_widths"_a, "vectorized"_a);
  m.def(
      "plan_update",
      [](int64_t max_width, bool vectorized, int64_t lookups) {
        const auto plan = oprack::plan_update(max_width, vectorized, lookups);
        return py::dict("lanes"_a = plan.lanes, "slots"_a = plan.slots, "chunk"_a = plan.chunk,
                        "tile"_a = plan.tile);
      },
      "max_width"_a, "vectorized"_a, "lookups"_a = 0);
}
