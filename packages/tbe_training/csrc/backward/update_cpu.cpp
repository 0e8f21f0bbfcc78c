#include "backward/update.h"
#include "lookup/floats_cpu.h"
#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"

namespace oprack {
namespace {

constexpr int64_t kTask = 4096;  // Lookups.

template <typename Optimizer>
struct HostRow {
  int64_t width;
  const float* gradient;
  float *weights, *first, *second;
  bool finite = true;

  Element at(int64_t c) const {
    return {gradient[c], weights[c], Optimizer::kHasFirst ? first[c] : 0,
            Optimizer::kHasSecond ? second[c] : 0};
  }
  template <typename Term>
  float sum(const Term& term) const {
    return sum_row(width, [&](int64_t c) { return term(at(c)); });
  }
  template <typename Term>
  float mean(const Term& term) {
    const float total = sum(term);  // Of the gradient's squares, which makes this check free.
    finite = std::isfinite(total);
    return total / width;
  }
  template <typename Change>
  void update(const Change& change) {
    if (!finite) return;
#pragma GCC ivdep
    for (int64_t c = 0; c < width; ++c) {
      Element e = at(c);
      change(e);
      weights[c] = e.weight;
      if constexpr (Optimizer::kHasFirst) first[c] = e.first;
      if constexpr (Optimizer::kHasSecond) second[c] = e.second;
    }
  }
};

// These three are kept out of line, or they would be compiled again for every optimizer.

[[gnu::noinline]] void add_gradients(float* sum, std::span<const Addend> addends, DType dtype,
                                     int64_t width, const Step& h) {
  if (h.clips) {
    vectorized(
        [&] { add_rows(sum, addends, dtype, width, [h](float g) { return h.clipped(g); }); });
  } else {
    vectorized([&] { add_rows(sum, addends, dtype, width, [](float g) { return g; }); });
  }
}

[[gnu::noinline]] void upconvert(float* row, const Target& target, DType dtype, int64_t width) {
  vectorized([&] {
    read_row(target.weights, dtype, width, [row](int64_t c, float value) { row[c] = value; });
  });
}

[[gnu::noinline]] void round_back(float* row, const Target& target, DType dtype, int64_t width,
                                  bool dithers) {
  const auto dither_row = [row, width, noise = target.noise]<DType kDtype>() {
    for (int c = 0; c < width; ++c) row[c] = dither<kDtype>(row[c], noise * column_noise(c));
  };
  vectorized([&] {
    if (dithers && dtype == DType::kFloat16) dither_row.template operator()<DType::kFloat16>();
    if (dithers && dtype == DType::kBFloat16) dither_row.template operator()<DType::kBFloat16>();
    write_row(target.weights, dtype, width, [row](int64_t c) { return row[c]; });
  });
}

// Lookups of one row that are added in one go.
struct Stretch {
  int end;
  bool ends_run;
  int64_t width;  // 0 if they train nothing.
  Target target;
};

// Up to kSize sorted lookups, worked out ahead so that their rows can be fetched in time.
struct Worklist {
  static constexpr int kSize = 512;
  Addend addends[kSize];
  Stretch stretches[kSize];
  int stretch_count;

  template <typename Optimizer, typename Rows>
  void fill(const Update& p, const Rows& rows, const Step& h, const SortedLookups sorted,
            int64_t first, int count) {
    const bool plain = p.batch.pooling == Pooling::kSum && !p.batch.slices && !sorted.bags;
    const int64_t stride = p.grad_stride * float_bytes(p.grad_dtype);
    // The lookups of one feature stay together, so most need no search for theirs.
    Range known_bags{};
    Source known{0, p.grad, 1};
    stretch_count = 0;
    int64_t row = sorted.row(first);
    for (int i = 0; i < count; ++i) {
      const uint32_t tag = sorted.tag(first + i);
      if (known_bags.holds(tag)) {
        addends[i] = {known.gradient + (tag - known_bags.begin) * stride, p.grad, h.inverse_scale};
      } else if (sorted.trains(row)) {
        known = p.source_of(sorted.bag_of(tag), tag);
        addends[i] = {known.gradient, p.grad,
                      known.scale * p.batch.sample_weight(tag) * h.inverse_scale};
        if (plain) {
          known_bags = {p.batch.first_bag(known.feature), p.batch.first_bag(known.feature + 1)};
          known.gradient -= (tag - known_bags.begin) * stride;
        }
      } else {
        addends[i] = {p.grad, p.grad, 0};
      }
      if (i >= kFetchAhead) addends[i - kFetchAhead].later = addends[i].row;

      const int64_t next_row = sorted.row(first + i + 1);
      if (next_row == row && i + 1 < count) continue;
      Stretch& stretch = stretches[stretch_count++] = {i + 1, next_row != row};
      if (sorted.trains(row)) {
        const Feature& feature = p.tables.features[known.feature];
        stretch.width = feature.width;
        stretch.target = target_of<Optimizer>(rows, feature, row, rows.dtype, h);
      }
      row = next_row;
    }
  }
};

// Updates the rows whose runs start in one range of the sorted lookups.
template <typename Optimizer, typename Rows>
class RowUpdater {
 public:
  RowUpdater(const Update& p, const Rows& rows, const Step& h, float* zeros, float* upconverted)
      : p_(p), rows_(rows), h_(h), sum_(zeros), upconverted_(upconverted) {}

  void run(const SortedLookups& sorted, Range range) {
    constexpr int kRowsAhead = 12;
    while (range.begin < range.end && !sorted.starts_row(range.begin)) ++range.begin;
    if (range.begin == range.end) return;
    while (range.end < sorted.count && !sorted.starts_row(range.end)) ++range.end;
    Worklist list;
    for (int64_t first = range.begin; first < range.end; first += Worklist::kSize) {
      list.fill<Optimizer>(p_, rows_, h_, sorted, first,
                           std::min<int64_t>(Worklist::kSize, range.end - first));
      for (int i = -kRowsAhead, begin = 0; i < list.stretch_count; ++i) {
        if (i + kRowsAhead < list.stretch_count) fetch(list.stretches[i + kRowsAhead]);
        if (i < 0) continue;
        const Stretch& stretch = list.stretches[i];
        add_gradients(sum_, {list.addends + begin, list.addends + stretch.end}, p_.grad_dtype,
                      stretch.width, h_);
        begin = stretch.end;
        if (!stretch.ends_run || stretch.width == 0) continue;
        if (!step(stretch.target, stretch.width)) p_.report_not_finite(sorted, first + begin - 1);
        std::fill_n(sum_, stretch.width, 0.0f);
      }
    }
  }

 private:
  void fetch(const Stretch& stretch) const {
    const Target& target = stretch.target;
    const int64_t state_bytes = stretch.width * sizeof(float);
    fetch_row(target.weights, stretch.width * float_bytes(rows_.dtype));
    if (target.first) fetch_row(target.first, Optimizer::kHasFirst ? state_bytes : 1);
    if (target.second) fetch_row(target.second, Optimizer::kHasSecond ? state_bytes : 1);
  }

  // Returns false, and changes nothing, if the gradient is not finite.
  bool step(const Target& target, int64_t width) {
    const Step h = h_;
    const DType dtype = rows_.dtype;
    const bool in_place = dtype == DType::kFloat32;
    if (!in_place) upconvert(upconverted_, target, dtype, width);
    HostRow<Optimizer> row{
        width, sum_, in_place ? reinterpret_cast<float*>(target.weights) : upconverted_,
        reinterpret_cast<float*>(target.first), reinterpret_cast<float*>(target.second)};
    if (!Optimizer::kHasRowState && h.skips_non_finite) {
      row.finite = std::isfinite(row.sum([](const Element& e) { return e.gradient; }));
    }
    float unused = 0;
    float& state = Optimizer::kHasRowState ? *target.row_state<Optimizer>() : unused;
    const float stepped = Optimizer::step(h, row, state);
    if (!row.finite) return false;
    state = stepped;
    if (!in_place) round_back(upconverted_, target, dtype, width, h.dithers);
    return true;
  }

  const Update p_;
  const Rows rows_;
  const Step h_;
  float *sum_, *upconverted_;
};

}  // namespace

void update_cpu(const Update& p, const RowAccessor& accessor, const SortedLookups& sorted,
                const Step& step) {
  if (step.overflowed) return;
  const int64_t size = clamp(sorted.count / 64, 2 * kFetchAhead, kTask);
  const int64_t width = round_up(p.tables.max_width, 16);  // Whole cache lines.
  dispatch_rows(accessor, [&]<typename Rows>(const Rows& rows) {
    dispatch_optimizer(p.optimizer, [&]<typename Optimizer>() {
      parallel_with_scratch<float>(
          sorted.count, size, width, 2 * width, [&](Range range, float* scratch) {
            vectorized([&] {
              RowUpdater<Optimizer, Rows>(p, rows, step, scratch, scratch + width)
                  .run(sorted, range);
            });
          });
    });
  });
}

}  // namespace oprack
