#include "oprack/module.h"

#include "lookup.h"
#include "update.h"

namespace py = pybind11;
using namespace py::literals;

PYBIND11_MODULE(_native, m) {
  oprack::bind_build_facts(m);
  m.def("plan_lookup_depth", &oprack::plan_lookup_depth, "lookups"_a, "bags"_a, "threads"_a,
        "sm_count"_a = 132);
  m.def(
      "plan_update",
      [](int64_t max_width, bool vectorized) {
        const auto plan = oprack::plan_update(max_width, vectorized);
        return py::dict("lanes"_a = plan.lanes, "slots"_a = plan.slots, "slabs"_a = plan.slabs);
      },
      "max_width"_a, "vectorized"_a);
}
