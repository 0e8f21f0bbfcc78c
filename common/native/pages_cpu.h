#pragma once

#include <sys/mman.h>

#include "oprack/basics.h"

namespace oprack {

// Asks for huge pages under new memory that is about to be filled. Faulting it in 4 KB at a time
// takes longer than the copy that fills it.
inline void advise_huge_pages(void* memory, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kPage = 2 << 20;
  const int64_t address = reinterpret_cast<intptr_t>(memory);
  const int64_t begin = round_up(address, kPage), end = (address + bytes) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace oprack
