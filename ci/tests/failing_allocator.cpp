// Preloaded into Python, this makes one chosen allocation fail: that of a CPU tensor, or a `new`
// in a wheel's kernel library. oprack.testing.memory drives it.
#include <link.h>
#include <malloc.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <new>
#include <span>

namespace {

std::atomic<int> left = -1;

// dladdr would take milliseconds, since it also searches torch's symbols.
const char* library_of(void* address) {
  struct Search {
    uintptr_t address;
    const char* name;
  } search{reinterpret_cast<uintptr_t>(address), ""};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) {
        Search& search = *static_cast<Search*>(data);
        for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
          const uintptr_t offset = search.address - library->dlpi_addr - segment.p_vaddr;
          if (segment.p_type == PT_LOAD && offset < segment.p_memsz) {
            search.name = library->dlpi_name;
            return 1;
          }
        }
        return 0;
      },
      &search);
  return search.name;
}

bool fails(void* caller, const char* library) {
  return left >= 0 && std::strstr(library_of(caller), library) && left-- == 0;
}

void* allocate(size_t bytes, size_t alignment, void* caller) {
  void* memory = fails(caller, "libkernels") ? nullptr : memalign(alignment, bytes);
  return memory ? memory : throw std::bad_alloc();
}

}  // namespace

// With a negative count, none fails.
extern "C" void oprack_fail_allocation_after(int count) { left = count; }

extern "C" int posix_memalign(void** memory, size_t alignment, size_t bytes) {
  *memory = fails(__builtin_return_address(0), "libc10") ? nullptr : memalign(alignment, bytes);
  return *memory ? 0 : ENOMEM;
}

void* operator new(size_t bytes) { return allocate(bytes, 16, __builtin_return_address(0)); }
void* operator new[](size_t bytes) { return allocate(bytes, 16, __builtin_return_address(0)); }

void* operator new(size_t bytes, std::align_val_t alignment) {
  return allocate(bytes, static_cast<size_t>(alignment), __builtin_return_address(0));
}
