// Turns exceptions into NCCL's results, and keeps the last one's message.
#pragma once

#include <exception>
#include <stdexcept>
#include <string>

#include "base/fail.hpp"
#include "turnout/nccl/nccl.h"

/// Exports a function under its profiling name too, as NCCL does.
#define TURNOUT_NCCL_ALIAS(name) \
  extern "C" __attribute__((alias(#name))) decltype(name) p##name  // NOLINT

namespace turnout::nccl {

/// A call that is wrong in its place, or that NCCL has and this library lacks.
class UsageError : public std::runtime_error {
 public:
  template <class... Parts>
  explicit UsageError(const Parts&... parts) : std::runtime_error(concat(parts...)) {}
};

/// Records the error for `ncclGetLastError`, under the function's name.
ncclResult_t report(const char* function, const std::exception_ptr& error) noexcept;

template <class Work>
ncclResult_t result_of(const char* function, const Work& work) noexcept {
  try {
    work();
    return ncclSuccess;
  } catch (const std::exception&) {
    return report(function, std::current_exception());
  }
}

/// What an argument points to.
template <class T>
T& given(const char* name, T* pointer) {
  if (pointer == nullptr) fail(ErrorCode::InvalidArgument, name, " is null");
  return *pointer;
}

}  // namespace turnout::nccl
