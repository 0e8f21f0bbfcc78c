// Walks positions together with the bags that own them.
#pragma once

#include "lookup/batch.h"

namespace oprack {

class Owners {
 public:
  explicit Owners(const Batch& batch) : batch_(batch), owned_(batch.owned()) {
    ordered_ = with_pointer(batch.offsets, [&](const auto* offsets) {
      return std::is_sorted(offsets, offsets + batch.bags + 1);
    });
  }

  // Calls `body(bag, range)`, in order, for the owned parts of `positions`.
  template <typename Body>
  void each(Range positions, const Body& body) const {
    int64_t begin = std::max(positions.begin, owned_.begin);
    const int64_t limit = std::min(positions.end, owned_.end);
    if (begin >= limit) return;
    for (uint32_t bag = batch_.owner_of(begin); begin < limit; ++bag) {
      const int64_t next = ordered_ ? batch_.bag(bag).end : batch_.first_owned(bag + 1);
      const int64_t end = std::min(next, limit);
      if (begin < end) body(bag, Range{begin, end});
      begin = end;
    }
  }

 private:
  const Batch& batch_;
  Range owned_;
  bool ordered_;
};

}  // namespace oprack
