// The host's side of error_record.h: turning a record into an exception or a warning.
#pragma once

#include <stdexcept>

#include "oprack/error_record.h"

namespace oprack {

// An error whose message already names its op.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// As `kNoGpuMemory`, for the host.
inline constexpr const char* kNoHostMemory =
    "the host is out of memory (DefaultCPUAllocator: can't allocate memory).";

void warn(const std::string& message);

// Warns of and raises what the records hold, and empties them. `remark` ends the error's message.
void surface(ErrorRecords& records, const char* remark);

// This library's records for all GPUs. `check_errors()` waits for each device that has asked.
ErrorRecords& records_of_gpu(int device);

}  // namespace oprack
