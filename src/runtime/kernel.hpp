#pragma once

#include <array>
#include <span>
#include <string>

#include "base/integers.hpp"
#include "base/source_file.hpp"
#include "turnout/tensor.hpp"

namespace turnout::cuda {

/// One `extern "C"` kernel that takes one struct by value.
struct KernelSource {
  std::string name;
  std::string text;
  std::span<const SourceFile> headers;
  int shared_bytes = 0;  ///< The size of its shared-memory struct.
};

/// A kernel loaded on one device. It lives as long as the process.
struct Kernel;

/// Takes the kernel from memory, from the disk cache or from NVRTC. Safe across threads and during
/// stream capture. It costs a look-up by the text, so callers on a hot path keep the result.
[[nodiscard]] const Kernel& load(int device, const KernelSource& source);

/// `load` for each distinct source, compiling in parallel.
void preload(int device, std::span<const KernelSource> sources);

/// A three-dimensional array of 16-bit elements, innermost axis first, and the box of it that one
/// TMA load moves into shared memory with the 128-byte swizzle. What lies outside the array reads
/// as 0.
struct BoxedTensor {
  const void* data;
  std::array<u64, 3> extents;
  std::array<u64, 2> outer_stride_bytes;
  std::array<u32, 3> box;
};

/// Writes the TMA descriptor (tensor map) of `tensor`, for `kernel`, to `map`: 128 bytes, aligned
/// to 128.
void encode_tensor_map(const Kernel& kernel, const BoxedTensor& tensor, void* map);

struct LaunchShape {
  unsigned blocks = 1;
  unsigned threads = 1;
  unsigned cluster = 1;
  /// Programmatic dependent launch (PDL): lets the kernel start before its predecessor ends, where
  /// the device can. It must then wait for that predecessor itself.
  bool pdl = false;
  /// What the kernel reads of this leaves L2 before anything else.
  std::span<const u8> read_once = {};
};

/// Every kernel is launched through this.
void launch(const Kernel& kernel, LaunchShape shape, const void* params, Stream stream);

}  // namespace turnout::cuda
