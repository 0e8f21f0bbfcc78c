// The groups that the table ops' arguments come in. _arguments.py has a named tuple for each, with
// the same fields in the same order.
#pragma once

#include <vector>

#include "oprack/ops/argument_groups.h"
#include "oprack/ops/tensors.h"

namespace oprack {

using Numbers = std::vector<int64_t>;
// AOTInductor passes an empty list as None.
using OptionalNumbers = std::optional<Numbers>;

#define TABLES_SCHEMA \
  "Tensor weights, Tensor? managed_weights, Tensor features, SymInt[] layout, Tensor? labels"
#define CHANGED_TABLES_SCHEMA                                                           \
  "Tensor(a!) weights, Tensor(b!)? managed_weights, Tensor features, SymInt[] layout, " \
  "Tensor? labels"
struct TableArguments : ArgumentGroup {
  Tensor weights = next<Tensor>();
  OptionalTensor managed_weights = next<OptionalTensor>();
  Tensor features = next<Tensor>();
  Numbers layout = next<Numbers>();
  OptionalTensor labels = next<OptionalTensor>();
};

#define BATCH_SCHEMA                                                                            \
  "Tensor indices, Tensor offsets, Tensor? sample_weights, int pooling_mode, int bounds_mode, " \
  "SymInt[]? batch_sizes, SymInt[]? widths"
struct BatchArguments : ArgumentGroup {
  Tensor indices = next<Tensor>();
  Tensor offsets = next<Tensor>();
  OptionalTensor sample_weights = next<OptionalTensor>();
  int64_t pooling_mode = next<int64_t>();
  int64_t bounds_mode = next<int64_t>();
  // Of a variable batch: the bags of each slice, and each feature's width.
  OptionalNumbers batch_sizes = next<OptionalNumbers>();
  OptionalNumbers widths = next<OptionalNumbers>();
};

#define FORWARD_SCHEMA \
  "Tensor hyperparameters, Tensor(c!) bad_count, ScalarType? output_dtype, bool dense"
struct ForwardArguments : ArgumentGroup {
  Tensor hyperparameters = next<Tensor>();
  Tensor bad_count = next<Tensor>();
  std::optional<ScalarType> output_dtype = next<std::optional<ScalarType>>();
  bool dense = next<bool>();
};

#define GRADIENT_SCHEMA "Tensor grad_output, Tensor hyperparameters"
struct GradientArguments : ArgumentGroup {
  Tensor grad_output = next<Tensor>();
  Tensor hyperparameters = next<Tensor>();  // As the forward saw them.
};

#define OPTIMIZER_SCHEMA                                                                         \
  "int optimizer, Tensor(c!)? momentum1, Tensor(d!)? managed_momentum1, Tensor(e!)? momentum2, " \
  "Tensor(f!)? managed_momentum2, Tensor(g!)? step, Tensor(h!)? rounding_state"
struct OptimizerArguments : ArgumentGroup {
  int64_t optimizer = next<int64_t>();
  OptionalTensor momentum1 = next<OptionalTensor>();
  OptionalTensor managed_momentum1 = next<OptionalTensor>();
  OptionalTensor momentum2 = next<OptionalTensor>();
  OptionalTensor managed_momentum2 = next<OptionalTensor>();
  OptionalTensor step = next<OptionalTensor>();
  OptionalTensor rounding_state = next<OptionalTensor>();
};

#define CACHE_SCHEMA                                                                              \
  "Tensor cached_tables, Tensor(i!) directory, Tensor(j!) line_rows, Tensor(k!) last_used, "      \
  "Tensor(l!) dirty, Tensor(m!) counters, Tensor(n!) stored_weights, Tensor(o!) cached_weights, " \
  "Tensor(p!)? stored_momentum1, Tensor(q!)? cached_momentum1, Tensor(r!)? stored_momentum2, "    \
  "Tensor(s!)? cached_momentum2"
struct CacheArguments : ArgumentGroup {
  Tensor cached_tables = next<Tensor>();
  Tensor directory = next<Tensor>();
  Tensor line_rows = next<Tensor>();
  Tensor last_used = next<Tensor>();
  Tensor dirty = next<Tensor>();
  Tensor counters = next<Tensor>();
  Tensor stored_weights = next<Tensor>();
  Tensor cached_weights = next<Tensor>();
  OptionalTensor stored_momentum1 = next<OptionalTensor>();
  OptionalTensor cached_momentum1 = next<OptionalTensor>();
  OptionalTensor stored_momentum2 = next<OptionalTensor>();
  OptionalTensor cached_momentum2 = next<OptionalTensor>();
};

}  // namespace oprack
