#include "oprack/module.h"

#include "gemm/planner.h"
#include "quantize/tiles.h"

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

  using oprack::Math;
  py::enum_<Math>(m, "Math", py::module_local())
      .value("fp8", Math::kFp8)
      .value("fp8_precise", Math::kFp8Precise)
      .value("fp8_blocks", Math::kFp8Blocks)
      .value("int8", Math::kInt8)
      .value("bf16_int4", Math::kBf16Int4)
      .value("fp8_int4", Math::kFp8Int4);
  m.def(
      "plan_gemm",
      [](Math math, int64_t m, int64_t n, int64_t k, int64_t groups, bool uneven, int sm_count) {
        if (std::min({m, n, k, groups, int64_t{sm_count} - 1}) < 1) {
          throw py::value_error("sizes must be positive, and sm_count at least 2");
        }
        const auto plan = oprack::plan_gemm({math, m, n, k, groups, uneven, n % 8 == 0}, sm_count);
        constexpr const char* kShared[] = {"nothing", "tokens", "weights"};
        return py::dict("channels"_a = plan.tile.channels, "tokens"_a = plan.tile.tokens,
                        "flipped"_a = plan.tile.flipped(), "ping_pong"_a = plan.ping_pong,
                        "share"_a = kShared[int(plan.share)], "split"_a = plan.split,
                        "resident"_a = plan.resident, "blocks"_a = plan.blocks);
      },
      "math"_a, "m"_a, "n"_a, "k"_a, "groups"_a = 1, "uneven"_a = false, "sm_count"_a = 132);
}
