#include "nccl/results.hpp"

#include <array>
#include <cstdio>
#include <mutex>

#include "base/environment.hpp"

namespace turnout::nccl {
namespace {

struct LastError {
  std::mutex mutex;
  std::string text;
};

LastError& last_error() {
  static auto* const last = new LastError;
  return *last;
}

ncclResult_t result_for(ErrorCode code) {
  switch (code) {
    case ErrorCode::InvalidArgument:
    case ErrorCode::InvalidType:
      return ncclInvalidArgument;
    case ErrorCode::Comm:
      return ncclRemoteError;
    case ErrorCode::OutOfMemory:
    case ErrorCode::Device:
      return ncclUnhandledCudaError;
    default:
      return ncclSystemError;
  }
}

ncclResult_t record_error(const char* function, const std::exception& error, ncclResult_t result) {
  const std::string text = concat(function, ": ", error.what());
  LastError& last = last_error();
  const std::scoped_lock lock(last.mutex);
  // Many programs show only the result's own text, and send their users to this variable.
  if (text != last.text && !environment("NCCL_DEBUG").empty())
    static_cast<void>(std::fprintf(stderr, "Turnout: %s\n", text.c_str()));
  last.text = text;
  return result;
}

}  // namespace

ncclResult_t report(const char* function, const std::exception_ptr& error) noexcept {
  try {
    std::rethrow_exception(error);
  } catch (const Error& known) {
    return record_error(function, known, result_for(known.code()));
  } catch (const UsageError& misuse) {
    return record_error(function, misuse, ncclInvalidUsage);
  } catch (const std::exception& other) {
    return record_error(function, other, ncclSystemError);
  }
}

}  // namespace turnout::nccl

const char* ncclGetErrorString(ncclResult_t result) {
#define TURNOUT_HINT " (NCCL_DEBUG=WARN prints the cause)"
  constexpr std::array kTexts = {"no error",
                                 "a CUDA call has failed" TURNOUT_HINT,
                                 "the system lacks something" TURNOUT_HINT,
                                 "internal error" TURNOUT_HINT,
                                 "invalid argument" TURNOUT_HINT,
                                 "invalid usage" TURNOUT_HINT,
                                 "a rank is missing, has failed or disagrees" TURNOUT_HINT,
                                 "in progress"};
#undef TURNOUT_HINT
  const auto index = static_cast<std::size_t>(result);
  return index < kTexts.size() ? kTexts.at(index) : "unknown result";
}
TURNOUT_NCCL_ALIAS(ncclGetErrorString);

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  thread_local std::string copy;
  turnout::nccl::LastError& last = turnout::nccl::last_error();
  const std::scoped_lock lock(last.mutex);
  return (copy = last.text).c_str();
}
TURNOUT_NCCL_ALIAS(ncclGetLastError);
