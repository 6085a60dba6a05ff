// Compiles the covering set of kernels for each architecture, which needs no GPU. For Hopper, where
// they are tuned, a register spill or a serialized wgmma is a failure too. TURNOUT_NVRTC chooses
// the compiler. Hopper's cubins go into the folder given, for check_machine_code.py.
// usage: compile_kernels [--share INDEX COUNT FOLDER] [ARCHITECTURE...], such as 90
#include <filesystem>
#include <fstream>
#include <iostream>
#include <mutex>
#include <regex>
#include <string>
#include <vector>

#include "base/parallel.hpp"
#include "covering.hpp"
#include "runtime/compiler.hpp"
#include "turnout/error.hpp"
#include "turnout/system.hpp"

namespace turnout {
namespace {

cuda::Capabilities typical_device(int number) {
  const bool large = number == 90 || number == 100;
  const int shared_kib = number == 80 ? 164 : 100;
  return {.name = "sm_" + std::to_string(number),
          .major = number / 10,
          .minor = number % 10,
          .sm_count = 100,
          .shared_bytes_per_sm = (large ? 228 : shared_kib) * 1024,
          .memory_bytes_per_second = 2e12,
          .clock_hertz = 2e9,
          .wgmma = number == 90,
          .tma = number >= 90,
          .clusters = number >= 90};
}

/// Empty if there is none.
std::string fault_of(const cuda::KernelSource& source, const cuda::Capabilities& device,
                     const std::filesystem::path& cubin) {
  static const std::regex slow("[1-9][0-9]* bytes spill stores|serialized|setmaxnreg.* ignored");
  try {
    const auto [image, log] = cuda::compile(source, {device.major, device.minor});
    if (device.wgmma && cubin.has_parent_path()) std::ofstream(cubin, std::ios::binary) << image;
    if (image.find("__cuda_syscall") != std::string::npos) {
      return "it makes a system call, for which the driver reserves a stack for every thread";
    }
    // A network is far slower than any spill.
    const bool tuned = device.wgmma && source.name != "turnout_across_nodes";
    return tuned && std::regex_search(log, slow) ? log : "";
  } catch (const Error& error) {
    return error.what();
  }
}

/// One of `count` parts of the set. Two architectures that take the same paths through the source
/// divide it between them.
struct Share {
  int index = 0;
  int count = 1;

  [[nodiscard]] std::vector<cuda::KernelSource> take(std::vector<cuda::KernelSource> sources,
                                                     int architecture) const {
    const int parts = count == 1 || architecture == 90 ? count : 2 * count;
    int place = index + (architecture == 89 || architecture == 120 ? count : 0);
    std::vector<cuda::KernelSource> taken;
    for (cuda::KernelSource& source : sources) {
      if (place++ % parts == 0) taken.push_back(std::move(source));
    }
    return taken;
  }
};

int run(const std::vector<int>& architectures, Share share, const std::filesystem::path& folder) {
  const SystemReport::Compiler compiler = system_report().compiler;
  if (!compiler.problem.empty()) {
    std::cerr << compiler.problem << '\n';
    return 2;
  }
  int all_failed = 0;
  for (const int number : architectures) {
    const cuda::Capabilities device = typical_device(number);
    const std::vector<cuda::KernelSource> sources =
        share.take(gpu::covering_kernels(device), number);
    std::mutex mutex;
    int failed = 0;
    parallel_for(std::ssize(sources), [&](i64 index, int /*thread*/) {
      const cuda::KernelSource& source = sources[static_cast<std::size_t>(index)];
      const auto cubin = folder / (compiler.version + '-' + std::to_string(index) + ".cubin");
      if (const std::string fault = fault_of(source, device, cubin); !fault.empty()) {
        const std::scoped_lock lock(mutex);
        std::cout << source.text << fault << '\n';
        ++failed;
      }
    });
    std::cout << "NVRTC " << compiler.version << ", " << device.name << ": "
              << std::ssize(sources) - failed << " passed, " << failed << " failed\n"
              << std::flush;
    all_failed += failed;
  }
  return all_failed == 0 ? 0 : 1;
}

}  // namespace
}  // namespace turnout

int main(int argc, char** argv) {
  const bool shared = argc > 4 && std::string(argv[1]) == "--share";
  turnout::Share share;
  if (shared) share = {std::stoi(argv[2]), std::stoi(argv[3])};
  std::vector<int> architectures;
  for (int i = shared ? 5 : 1; i < argc; ++i) architectures.push_back(std::stoi(argv[i]));
  if (architectures.empty()) architectures = {80, 89, 90, 100, 120};
  return turnout::run(architectures, share, shared ? argv[4] : "");
}
