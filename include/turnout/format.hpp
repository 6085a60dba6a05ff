#pragma once

#include <cstdint>
#include <string_view>

namespace turnout {

enum class Format : std::uint8_t {
  Nvfp4,
  W8,
  BFloat16,
  Float16,
  Mxfp4,
  W4,
  Fp8,
  Mxfp8,
  Float32,
  Affine
};

/// Takes "nvfp4", "mxfp4", "w4", "w8", "fp8", "mxfp8", "affine", "bf16", "fp16" or "fp32".
[[nodiscard]] Format parse_format(std::string_view name);
[[nodiscard]] std::string_view to_string(Format format) noexcept;

}  // namespace turnout
