// This wheel's layouts for sparse/segment_copy.h.
#pragma once

#include "oprack/arithmetic.h"
#include "sparse/segment_copy.h"

namespace oprack {

// A jagged tensor's tree of offsets, beside the dense shape [batch, *max_lengths] that holds it.
struct Levels {
  static constexpr int kMost = 8;
  struct Level {
    IndexView offsets;
    int64_t nodes;       // `offsets` has one more entry.
    int64_t children;    // The nodes of the next level, or the rows.
    int64_t max_length;  // The dense room for each node's children.
    int64_t slots;       // The dense room for last-level nodes under each of this level's.

    OPRACK_HOST_DEVICE Range children_of(int64_t node) const {
      const Range range = range_at(offsets, node);
      return range.within(children) ? range : Range{};
    }
  };

  Level level[kMost];
  int depth;
  int64_t most_nodes;
  ErrorSink bad_offset;  // The level, the position and the value.

  OPRACK_HOST_DEVICE const Level& last() const { return level[depth - 1]; }

  OPRACK_HOST_DEVICE int64_t audits() const { return most_nodes + 1; }
  OPRACK_HOST_DEVICE void audit(int64_t i) const {
    for (int l = 0; l < depth; ++l) {
      const Level& at = level[l];
      if (i > at.nodes) continue;
      const int64_t value = at.offsets[i], previous = i > 0 ? at.offsets[i - 1] : 0;
      // After a value that is too high, only that one is to blame.
      const bool low = value < 0 || (value < previous && previous <= at.children);
      if (low || value > at.children) bad_offset.report(l, i, value);
    }
  }
};

// Jagged to dense. A segment is the dense room of one last-level node.
struct Padding : Levels {
  int64_t segments;

  OPRACK_HOST_DEVICE int64_t operator[](int64_t s) const { return s * last().max_length; }

  OPRACK_HOST_DEVICE Range source(int64_t s) const {
    int64_t node = depth == 1 ? s : s / level[0].slots;
    for (int l = 0; l + 1 < depth; ++l) {
      const Range children = level[l].children_of(node);
      const int64_t child = s % level[l].slots / level[l + 1].slots;
      if (child >= children.size()) return {};
      node = children.begin + child;
    }
    return last().children_of(node);
  }
};

// Dense to jagged. A segment is one last-level node.
struct Unpadding : Levels {
  int64_t segments, rows;
  ErrorSink bad_total;  // `rows`, and where the offsets end.

  OPRACK_HOST_DEVICE int64_t operator[](int64_t s) const { return fetch(last().offsets, s); }

  OPRACK_HOST_DEVICE Range source(int64_t node) const {
    int64_t slot = 0;
    for (int l = depth - 2; l >= 0; --l) {
      const int64_t parent = last_at_most(level[l].offsets, level[l].nodes, node);
      if (parent < 0) return {};
      const Range children = level[l].children_of(parent);
      if (!children.holds(node) || node - children.begin >= level[l].max_length) return {};
      slot += (node - children.begin) * level[l + 1].slots;
      node = parent;
    }
    slot += node * level[0].slots;
    return {slot * last().max_length, (slot + 1) * last().max_length};
  }

  OPRACK_HOST_DEVICE void audit(int64_t i) const {
    Levels::audit(i);
    if (i == 0 && (*this)[segments] > rows) bad_total.report(rows, (*this)[segments]);
  }
};

// Every segment counts up from 0. The last ends at `rows`.
struct Counting {
  IndexView offsets;
  int64_t segments, rows;
  ErrorSink bad_offset;  // The position, the value and `rows`.

  OPRACK_HOST_DEVICE int64_t operator[](int64_t s) const {
    const int64_t start = fetch(offsets, s - (s == segments));
    return s < segments ? start : rows;
  }
  OPRACK_HOST_DEVICE Range source(int64_t) const { return {0, rows}; }

  OPRACK_HOST_DEVICE int64_t audits() const { return segments; }
  OPRACK_HOST_DEVICE void audit(int64_t s) const {
    const int64_t value = offsets[s];
    if (value > (*this)[s + 1] || (s == 0 && value != 0)) bad_offset.report(s, value, rows);
  }
};

}  // namespace oprack
