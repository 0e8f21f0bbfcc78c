#include "oprack/module.h"

#include "gemm_plan.h"
#include "quantize_rows.h"

namespace py = pybind11;
using namespace py::literals;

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
  m.def(
      "plan_gemm",
      [](int64_t m, int64_t n, bool fast_accum, int sm_count) {
#define OPRACK_NAME(name) #name,
        static constexpr const char* kNames[] = {OPRACK_GEMM_TILES(OPRACK_NAME)};
        return kNames[static_cast<int>(oprack::plan_gemm(m, n, fast_accum, sm_count))];
      },
      "m"_a, "n"_a, "fast_accum"_a = true, "sm_count"_a = 132);
}
