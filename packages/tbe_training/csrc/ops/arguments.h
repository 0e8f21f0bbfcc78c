// Checks the arguments that the ops share. All that the module's caller supplies is checked. The
// `features` table, the `widths` and the cache's contents, which the module derives from its specs,
// are trusted.
#pragma once

#include "backward/backward.h"
#include "lookup/ops/lookup.h"
#include "ops/groups.h"
#include "tables/row_accessor.h"

namespace oprack {

inline constexpr const char* kModule = "SplitTableBatchedEmbeddingBagsCodegen";
inline constexpr const char* kDenseModule = "DenseTableBatchedEmbeddingBagsCodegen";

// `count` values, split between `on_device` and, if it is given, `managed`.
Store checked_store(const Call& call, const char* name, const Tensor& on_device,
                    const OptionalTensor& managed, ScalarType dtype, int64_t count);

Cache checked_cache(const Call& call, const CacheArguments& arguments);

// The views here last as long as this object and its call.
class Inputs {
 public:
  Inputs(Call& call, const TableArguments& table_arguments, const BatchArguments& batch_arguments);
  Inputs(Call& call, const TableArguments& table_arguments, const BatchArguments& batch_arguments,
         const CacheArguments& cache_arguments);

  RowAccessor accessor() const;

  Backward backward(const GradientArguments& gradient);

  Tables tables;
  DirectRows rows;
  std::optional<Cache> cache;
  Batch batch;
  int64_t total_weights;
  Numbers rising_widths;  // Each width once; at least the widest.
  Numbers output_shape;

 private:
  void read_tables(const TableArguments& arguments);
  void read_batch(const BatchArguments& arguments);
  void read_slices(const Numbers& batch_sizes, const Numbers& widths);

  Call& call_;
  std::vector<Tensor> kept_;
};

}  // namespace oprack
