// The steps that bindings of selection.h share, on either device.
#pragma once

#include "oprack/ops/call.h"
#include "sparse/selection.h"

namespace oprack {

// Checks `indices`, the argument `name`. `bad_index` is the message for one outside [0, limit).
Picks picks_of(Call& call, const Tensor& indices, const char* name, const char* bad_index,
               int64_t limit, int64_t keys = 1, int64_t parts = 1);

// Sums up the output's offsets, and the input's unless `offsets` gives them. `rows`, `bad_output`
// and `bad_total` are left for the caller. `picked_lengths` may be null.
Selection make_selection(Call& call, const Picks& picks, const Lengths& lengths,
                         std::optional<IndexView> offsets, IndexOutput picked_lengths);

// Sets `rows` to the argument `name`, or waits for them if that was not given. `mismatch` is the
// message for `bad_total`.
void size_selection(Call& call, Selection& selection, std::optional<int64_t> given,
                    const char* name, const char* mismatch);

// Checks that `weights`, if given, has a row for each of `values`.
void check_weights(const Call& call, const OptionalTensor& weights, int64_t rows,
                   const char* values);

Tensor select_rows(Call& call, const Selection& selection, const Tensor& source);
Tensor selection_gradient(Call& call, Selection selection, const Tensor& grad);

}  // namespace oprack
