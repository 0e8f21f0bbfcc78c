#include "forward/forward.h"
#include "lookup/long_bags.cuh"
#include "lookup/sequence.cuh"
#include "tables/row_accessor.cuh"

namespace oprack {

// Pooling takes a launch for each type of table, so that each kernel holds only its own registers.
void launch_forward(const Gpu& gpu, const Lookup& p, const QuantizedRows& rows,
                    const Formats& formats) {
  if (p.batch.pooling == Pooling::kNone) return launch_sequence_lookup(gpu, p, rows);
  bool first = true;
  const auto pool = [&]<typename Reader>(std::type_identity<Reader>, uint32_t kinds) {
    QuantizedRows served = rows;
    served.kinds = kinds;
    launch_pooled_lookup<Reader>(gpu, p, served, std::exchange(first, false));
  };
  uint32_t others = formats.may_be_unaligned ? ~0u << kUnaligned : 0;
  for (int type = 0; type < kRowTypes; ++type) {
    const int64_t divisor = formats.divisors[type];
    if (divisor == 0) continue;
    if (divisor % vector_values(type) != 0) {
      others |= 1 << type;
    } else if (type == kFp32) {
      pool(std::type_identity<FloatReader<float, 4>>(), 1 << type);
    } else if (type == kFp16) {
      divisor % 8 == 0 ? pool(std::type_identity<FloatReader<Half, 8>>(), 1 << type)
                       : pool(std::type_identity<FloatReader<Half, 4>>(), 1 << type);
    } else {
      dispatch_int<kInt8, kInt4, kInt2>(
          type, [&]<int kType>() { pool(std::type_identity<CodeReader<kType>>(), 1 << type); });
    }
  }
  if (others) pool(std::type_identity<AnyReader>(), others);
  launch_long_bags(gpu, p, rows);
}

}  // namespace oprack
