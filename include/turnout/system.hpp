#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace turnout {

/// The library's version, such as "0.1.0".
[[nodiscard]] std::string_view version() noexcept;

/// The number of CUDA devices. Zero without a driver.
[[nodiscard]] int gpu_count() noexcept;

/// What Turnout found on this machine. Each `problem` is empty if the part is usable, and otherwise
/// says why it is not and what to do.
struct SystemReport {
  struct Driver {
    std::string version;  ///< The newest CUDA it runs, such as "13.0".
    std::string problem;
  };
  struct Gpu {
    std::string name;
    std::string architecture;  ///< Such as "sm_90".
    int sm_count = 0;
    std::size_t memory_bytes = 0;
    double memory_bytes_per_second = 0;  ///< Nominal, from the memory clock and bus width.
    std::string problem;
  };
  struct Compiler {
    std::string version;  ///< NVRTC's, such as "12.8".
    std::string path;
    std::string problem;
  };
  struct Cache {
    std::string folder;
    std::size_t kernel_count = 0;
    std::size_t bytes = 0;
    std::string problem;
  };

  Driver driver;
  std::vector<Gpu> gpus;  ///< In the order of their device indices.
  Compiler compiler;
  Cache cache;
};

/// Does not throw for anything that is missing, and creates no CUDA context.
[[nodiscard]] SystemReport system_report();

}  // namespace turnout
