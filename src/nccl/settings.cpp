#include "nccl/settings.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>

#include "base/environment.hpp"
#include "base/fail.hpp"
#include "base/site_folders.hpp"

namespace turnout::nccl {
namespace {

/// NCCL waits for ever. This is PyTorch's limit for it.
constexpr double kDefaultSeconds = 600;

/// In a wheel this library is SITE/turnout/lib/turnout/libnccl.so.2, beside NVRTC's and UCX's.
void find_own_site() {
  Dl_info own;
  if (dladdr(&kDefaultSeconds, &own) == 0) return;
  const std::filesystem::path file = std::filesystem::weakly_canonical(own.dli_fname);
  const std::filesystem::path package = file.parent_path().parent_path().parent_path();
  if (package.filename() == "turnout") set_site_folders({package.parent_path()});
}

double timeout_seconds() {
  const std::string text = environment("TURNOUT_NCCL_TIMEOUT");
  if (text.empty()) return kDefaultSeconds;
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end == '\0' && seconds > 0) return seconds;
  fail(ErrorCode::InvalidArgument, "TURNOUT_NCCL_TIMEOUT is \"", text,
       "\", but must be a positive number of seconds");
}

}  // namespace

Device current_place() {
  const std::string name = environment("TURNOUT_NCCL_DEVICE");
  if (name.empty() || name == "cuda" || name == "cpu")
    return Device::parse(name.empty() ? "cuda" : name);
  fail(ErrorCode::InvalidArgument, "TURNOUT_NCCL_DEVICE is \"", name,
       R"("; expected "cuda" or "cpu")");
}

comm::Options options_on(Device device) {
  static std::once_flag once;
  std::call_once(once, find_own_site);
  return {.device = device, .timeout = timeout_seconds()};
}

}  // namespace turnout::nccl
