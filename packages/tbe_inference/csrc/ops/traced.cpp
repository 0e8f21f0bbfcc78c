// The ops that programs traced on FBGEMM hold.
#include "lookup/ops/lookup.h"
#include "oprack/ops/rows.h"
#include "traced/steps.h"

namespace oprack {
namespace {

using OptionalInt = std::optional<int64_t>;

void check_bounds(const Tensor& rows_per_table, const Tensor& indices, const Tensor& offsets,
                  int64_t mode, const Tensor& warning, const OptionalTensor& /*weights*/,
                  const OptionalTensor& B_offsets, int64_t, const OptionalTensor&, int64_t, int64_t,
                  int64_t, bool) {
  Call call("bounds_check_indices", indices);
  call.check(!B_offsets, "B_offsets is not supported");
  call.check(in_range(mode, 7), "unknown bounds_check_mode ", mode);
  if (mode > kNoCheck) mode = 6 - mode;  // V2_IGNORE, V2_WARNING and V2_FATAL.
  const IndexView rows = call.offsets(rows_per_table, "rows_per_table");
  const Tables tables{.feature_count = rows_per_table.numel()};
  const Tensor ids = call.contiguous(indices);
  const Batch batch = checked_batch(call, tables, ids, offsets, std::nullopt, 0, mode);
  fixed_output_shape(call, tables, batch);
  const CheckBounds check{checking_lookup(call, tables, batch, mode, warning), rows,
                          index_output(ids)};
  const int64_t jobs = std::max(batch.bags, batch.lookups);
  call.run([&] { parallel_each(jobs, 4, check); },
           [&](const auto& gpu) { launch_check_bounds(gpu, jobs, check); });
  if (!indices.is_contiguous()) call.copy(indices, ids);
  if (mode == kFatal) call.raise_errors();
}

Tensor remap_ids(const Tensor& indices, const Tensor& offsets, const Tensor& index_remappings,
                 const Tensor& index_remappings_offsets) {
  Call call("pruned_array_lookup", indices);
  const IndexView starts = call.offsets(index_remappings_offsets, "index_remappings_offsets");
  const Tables tables{.feature_count = index_remappings_offsets.numel() - 1};
  call.check(tables.feature_count > 0, "index_remappings_offsets describes no feature");
  call.check_rank(index_remappings, "index_remappings", 1);
  const Batch batch = checked_batch(call, tables, indices, offsets, std::nullopt, 0, kNoCheck);
  fixed_output_shape(call, tables, batch);
  const Tensor rows = call.empty(indices.sizes(), indices.scalar_type());
  const RemapIds remap{.batch = batch,
                       .remappings = call.indices(index_remappings, "index_remappings"),
                       .starts = starts,
                       .remapping_count = index_remappings.numel(),
                       .rows = index_output(rows),
                       .bad_start = call.errors("index_remappings_offsets gives feature {0} the "
                                                "range [{1}, {2}), which index_remappings lacks")};
  call.run([&] { parallel_each(batch.lookups, 4, remap); },
           [&](const auto& gpu) { launch_remap_ids(gpu, remap); });
  return rows;
}

// FBGEMM leaves an empty buffer on any device.
const char* checked_bytes(const Call& call, const Tensor& weights, const char* name) {
  if (weights.numel() == 0) return nullptr;
  call.check_dtype(weights, name, {ScalarType::Byte});
  call.check(weights.is_contiguous(), name, " must be contiguous");
  return static_cast<const char*>(weights.const_data_ptr());
}

Tensor look_up(const Tensor& dev_weights, const Tensor& uvm_weights,
               const Tensor& weights_placements, const Tensor& weights_offsets,
               const Tensor& weights_tys, const Tensor& D_offsets, int64_t total_D,
               int64_t max_int2_D, int64_t max_int4_D, int64_t max_int8_D, int64_t max_float16_D,
               int64_t max_float32_D, const Tensor& indices, const Tensor& offsets,
               int64_t pooling_mode, const OptionalTensor& indice_weights, int64_t output_dtype,
               const OptionalTensor&, const OptionalTensor&, OptionalInt row_alignment,
               OptionalInt max_float8_D, OptionalInt, OptionalInt) {
  Call call("int_nbit_split_embedding_codegen_lookup_function", indices);
  call.check(max_float8_D.value_or(0) == 0, "FP8 tables are not supported");
  call.check_dtype(weights_tys, "weights_tys", {ScalarType::Byte});
  const int64_t count = weights_tys.numel();
  call.check(count > 0 && weights_placements.numel() == count && weights_offsets.numel() == count &&
                 D_offsets.numel() == count + 1,
             "weights_placements, weights_offsets and weights_tys must have an entry for each "
             "feature, and D_offsets one more");
  DescribeTables described{
      .placements = call.indices(weights_placements, "weights_placements"),
      .starts = call.indices(weights_offsets, "weights_offsets"),
      .columns = call.indices(D_offsets, "D_offsets"),
      .types = static_cast<const uint8_t*>(call.data(weights_tys)),
      .count = count,
      .total_width = total_D,
      .row_alignment = row_alignment.value_or(call.on_gpu() ? 16 : 1),
      .max_widths = {max_float32_D, max_float16_D, max_int8_D, max_int4_D, max_int2_D},
      .device = checked_bytes(call, dev_weights, "dev_weights"),
      .managed = checked_bytes(call, uvm_weights, "uvm_weights"),
      .device_bytes = dev_weights.numel(),
      .managed_bytes = uvm_weights.numel(),
      .misfit = call.errors(
          "the placement, offset, type or width of feature {0} does not fit the other arguments")};
  const int64_t max_width = std::min(std::ranges::max(described.max_widths), total_D);
  call.check(max_width > 0 && total_D <= kWidestRow,
             "total_D and the largest width must be from 1 to 2^30");
  call.check(0 < described.row_alignment && described.row_alignment <= kWidestRow,
             "row_alignment must be from 1 to 2^30, but is ", described.row_alignment);

  const bool pooled = pooling_mode != static_cast<int>(Pooling::kNone);
  Tables tables{.feature_count = count,
                .total_width = total_D,
                .max_width = max_width,
                .width_divisor = pooled || max_width % 4 != 0 ? 1 : 4};
  const Batch batch = checked_batch(call, tables, indices, offsets,
                                    pooled ? indice_weights : std::nullopt, pooling_mode, kIgnore);
  const Tensor output =
      call.empty(fixed_output_shape(call, tables, batch), float_of_sparse_type(call, output_dtype));
  described.only_width = pooled ? 0 : max_width;
  tables.features = described.features = call.scratch<Feature>(count);
  described.formats = call.scratch<TableFormat>(count);
  described.output = static_cast<char*>(output.mutable_data_ptr());
  described.output_bytes = output.numel() * output.element_size();

  const Lookup problem{tables, batch, described.output, to_dtype(output.scalar_type())};
  const QuantizedRows rows{described.device, described.managed, described.device_bytes,
                           described.formats};
  Formats formats{.may_be_unaligned = true};
  for (int type = 0; type < kRowTypes; ++type) {
    formats.divisors[type] = described.max_widths[type] > 0 ? vector_values(type) : 0;
  }
  call.run(
      [&] {
        for (int64_t f = 0; f < count; ++f) {
          if (!described.describe(f)) return;
        }
        forward_cpu(problem, rows);
      },
      [&](const auto& gpu) {
        launch_describe_tables(gpu, described);
        launch_forward(gpu, problem, rows, formats);
      });
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "bounds_check_indices(Tensor rows_per_table, Tensor(a!) indices, Tensor(b!) offsets, "
      "int bounds_check_mode, Tensor(c!) warning, Tensor(d!)? weights=None, Tensor? "
      "B_offsets=None, "
      "SymInt max_B=-1, Tensor? b_t_map=None, int info_B_num_bits=-1, int info_B_mask=-1, "
      "int bounds_check_version=1, bool prefetch_pipeline=False) -> ()");
  m.def(
      "pruned_array_lookup(Tensor indices, Tensor offsets, Tensor index_remappings, "
      "Tensor index_remappings_offsets) -> Tensor");
  m.def(
      "int_nbit_split_embedding_codegen_lookup_function(Tensor dev_weights, Tensor uvm_weights, "
      "Tensor weights_placements, Tensor weights_offsets, Tensor weights_tys, Tensor D_offsets, "
      "SymInt total_D, int max_int2_D, int max_int4_D, int max_int8_D, int max_float16_D, "
      "int max_float32_D, Tensor indices, Tensor offsets, int pooling_mode, Tensor? "
      "indice_weights, "
      "int output_dtype=1, Tensor? lxu_cache_weights=None, Tensor? lxu_cache_locations=None, "
      "int? row_alignment=None, int? max_float8_D=0, int? fp8_exponent_bits=-1, "
      "int? fp8_exponent_bias=-1) -> Tensor");
}
OPRACK_IMPL("bounds_check_indices", check_bounds)
OPRACK_IMPL("pruned_array_lookup", remap_ids)
OPRACK_IMPL("int_nbit_split_embedding_codegen_lookup_function", look_up)

}  // namespace oprack
