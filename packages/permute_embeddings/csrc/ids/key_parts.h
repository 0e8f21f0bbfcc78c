// Permuting keys moves each key's values as a whole, so it needs no offset per bag. A key's bags
// are cut into a few parts, which many workers can add up, and the parts are the segments to
// select.
#pragma once

#include "sparse/selection.h"

namespace oprack {

struct KeyParts {
  static constexpr int kBags = 512;  // In a part.

  Picks picks;
  Lengths lengths;  // [keys, batch]
  int64_t batch;
  int64_t* totals;       // [keys, parts]
  IndexOutput permuted;  // [picks, batch]; may be null.

  // Job i < picks.inputs() adds up part i; the jobs after those copy a part of the output each.
  OPRACK_HOST_DEVICE int64_t jobs() const {
    return picks.inputs() + (permuted.data != nullptr ? picks.outputs() : 0);
  }

  OPRACK_HOST_DEVICE Range bags_of(int64_t part) const {
    const auto [whole, within] = picks.by_parts.divide(part);
    const int64_t key = whole, first = within * kBags;
    return {key * batch + first, key * batch + clamp(first + kBags, 0, batch)};
  }
};

void launch_key_parts(const Gpu& gpu, const KeyParts& parts);

}  // namespace oprack
