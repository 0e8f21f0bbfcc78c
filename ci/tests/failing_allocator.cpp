// Preloaded into Python, this makes one chosen allocation fail: that of a CPU tensor, or a `new`
// in a wheel's kernel library. oprack.testing.memory drives it.
#include <dlfcn.h>
#include <malloc.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <new>

namespace {

std::atomic<int> left = -1;

bool fails(void* caller, const char* library) {
  Dl_info info;
  return left >= 0 && dladdr(caller, &info) && std::strstr(info.dli_fname, library) && left-- == 0;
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
