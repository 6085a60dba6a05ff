#pragma once

#include <optional>
#include <span>

#include "base/integers.hpp"
#include "turnout/array.hpp"
#include "turnout/weight.hpp"

namespace turnout::ops {

/// Detects ranks that loaded different layers or models by mistake. It is FNV-1a, a word at a time,
/// and is not cryptographic.
class Fingerprint {
 public:
  template <class... Numbers>
  Fingerprint& add(Numbers... numbers) {
    for (const u64 number : {__builtin_bit_cast(u64, static_cast<double>(numbers))...}) mix(number);
    return *this;
  }

  /// Contiguous, on any device.
  Fingerprint& add_memory(const Tensor& tensor) {
    const Array host(tensor.dtype(), tensor.shape());
    copy(tensor, host);
    const std::size_t bytes = host.element_count() * size_of(host.dtype());
    for (const u32 word : std::span(static_cast<const u32*>(host.data()), bytes / sizeof(u32)))
      mix(word);
    for (const u8 byte :
         std::span(static_cast<const u8*>(host.data()), bytes).last(bytes % sizeof(u32)))
      mix(byte);
    return *this;
  }

  /// By its public form, since the packed one has padding.
  Fingerprint& add_weight(const Weight& weight) {
    const auto [codes, scales, global_scale, zero_points, biases, bits, order] = weight.to_codes();
    add(static_cast<int>(weight.format()), weight.group_size(), bits).add_memory(codes);
    for (const std::optional<Array>& part : {scales, global_scale, zero_points, biases, order}) {
      if (part) add_memory(*part);
    }
    return *this;
  }

  void mix(u64 word) {
    value_ = (value_ ^ word) * 0x100000001b3U;
    value_ ^= value_ >> 29;
  }

  [[nodiscard]] u64 value() const { return value_; }

 private:
  u64 value_ = 0xcbf29ce484222325U;
};

}  // namespace turnout::ops
