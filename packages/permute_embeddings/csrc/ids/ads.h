// Layouts for sparse/segment_copy.h that reorder [request][feature][ad] to [feature][request][ad].
#pragma once

#include "oprack/arithmetic.h"
#include "sparse/segment_copy.h"

namespace oprack {

// The output has `ads` places for each feature. Those past the last request's ads are empty.
struct Ads {
  IndexView batch_offsets;
  int64_t requests, features, ads;
  int64_t least_total, most_total;  // Where `batch_offsets` may end.
  bool broadcast;                   // The input has one entry for all the ads of a request.
  ErrorSink bad_batch_offset;       // The position and the value.

  // The input entry of an output place, or -1.
  OPRACK_HOST_DEVICE int64_t entry(int64_t place) const {
    const int64_t feature = place / ads, ad = place % ads;
    const int64_t request = last_at_most(batch_offsets, requests + 1, ad);
    if (!in_range(request, requests)) return -1;
    const Range own = range_at(batch_offsets, request);
    if (!own.within(most_total) || !own.holds(ad)) return -1;
    if (broadcast) return request * features + feature;
    return own.begin * features + feature * own.size() + ad - own.begin;
  }

  OPRACK_HOST_DEVICE void audit_request(int64_t i) const {
    if (i > requests) return;
    const int64_t value = batch_offsets[i];
    const bool ordered = i == 0 ? value == 0 : value >= batch_offsets[i - 1];
    if (!ordered || value > most_total || (i == requests && value < least_total)) {
      bad_batch_offset.report(i, value);
    }
  }
};

// A segment is one length.
struct AdLengths : Ads {
  int64_t segments;

  OPRACK_HOST_DEVICE int64_t operator[](int64_t s) const { return s; }
  OPRACK_HOST_DEVICE Range source(int64_t s) const {
    const int64_t at = entry(s);
    return at < 0 ? Range{} : Range{at, at + 1};
  }
  OPRACK_HOST_DEVICE int64_t audits() const { return requests + 1; }
  OPRACK_HOST_DEVICE void audit(int64_t i) const { audit_request(i); }
};

// A segment is one bag.
struct AdBags : Ads {
  IndexView old_offsets, new_offsets;
  int64_t segments, old_bags, old_rows, rows;
  ErrorSink bad_bag;  // The new bag, and its two offsets.

  OPRACK_HOST_DEVICE int64_t operator[](int64_t s) const { return fetch(new_offsets, s); }
  OPRACK_HOST_DEVICE Range source(int64_t s) const {
    const Range run = old_run(s);
    return run.within(old_rows) ? run : Range{};
  }

  OPRACK_HOST_DEVICE int64_t audits() const {
    return requests + 1 > segments ? requests + 1 : segments;
  }
  OPRACK_HOST_DEVICE void audit(int64_t i) const {
    audit_request(i);
    if (i >= segments) return;
    const Range own = range_at(new_offsets, i), run = old_run(i);
    if (!own.within(rows) || !run.within(old_rows) || own.size() != run.size() ||
        (i == 0 && own.begin != 0)) {
      bad_bag.report(i, own.begin, own.end);
    }
  }

 private:
  OPRACK_HOST_DEVICE Range old_run(int64_t s) const {
    const int64_t at = entry(s);
    return at < 0 ? Range{} : at < old_bags ? range_at(old_offsets, at) : Range{-1, -1};
  }
};

}  // namespace oprack
