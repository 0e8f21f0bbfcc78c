#include "oprack/sort.cuh"
#include "sparse/inverse_index.h"

namespace oprack {
namespace {

struct Number {
  uint32_t* numbers;
  __device__ void operator()(int64_t i) const { numbers[i] = i; }
};

struct FindStart {
  const uint32_t* sorted;
  int64_t count;
  uint32_t* starts;
  __device__ void operator()(int64_t item) const {
    starts[item] = last_at_most(sorted, count, item - 1) + 1;
  }
};

}  // namespace

InverseIndex invert_index(const Gpu& gpu, uint32_t* item_of, int64_t count, int64_t items) {
  uint32_t* numbers = gpu.allocate<uint32_t>(count + items + 1);
  uint32_t* starts = numbers + count;
  launch_each(gpu, count, Number{numbers});
  const auto sorted = sort_pairs<uint32_t, uint32_t>(gpu, {item_of, numbers}, count, items);
  launch_each(gpu, items + 1, FindStart{sorted.keys, count, starts});
  return {starts, sorted.values};
}

}  // namespace oprack
