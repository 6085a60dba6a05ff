#include "support/collective_values.hpp"

#include "base/float_bits.hpp"
#include "base/unaligned.hpp"

namespace turnout::test {
namespace {

double input_at(const CollectiveValues& values, int sender, i64 at) {
  const u32 bits =
      (sender * 0x01000193U + values.seed * 0x9e3779b1U + static_cast<u32>(at) * 0x85ebca6bU + 1) *
      0x2c1b3c6dU;
  if (values.dtype == DType::Int32) return static_cast<int>(bits);  // Their sums wrap.
  if (values.dtype == DType::UInt8) return bits >> 24;
  // Exact in the type, and so far apart that the order of a sum shows.
  const int digits = values.dtype == DType::Float32 ? 20 : 8;
  return (static_cast<int>(bits) >> (32 - digits)) / static_cast<double>(8 << (bits >> 4) % 12);
}

template <class ValueAt>
void write_all(char* place, DType dtype, i64 first, i64 count, const ValueAt& value_at) {
  const auto size = size_of(dtype);
  for (i64 at = first; at < first + count; ++at, place += size) {
    const double value = value_at(at);
    const auto single = static_cast<float>(value);
    if (dtype == DType::Float32) store(place, single);
    if (dtype == DType::BFloat16) store(place, float_to_bf16(single));
    if (dtype == DType::Float16) store(place, float_to_fp16(single));
    if (dtype == DType::Int32) store(place, static_cast<u32>(static_cast<i64>(value)));
    if (dtype == DType::UInt8) store(place, static_cast<u8>(static_cast<i64>(value)));
  }
}

}  // namespace

void CollectiveValues::write_input(char* place, int sender, i64 first, i64 count) const {
  write_all(place, dtype, first, count, [&](i64 at) { return input_at(*this, sender, at); });
}

void CollectiveValues::write_sum(char* place, std::span<const int> nodes, i64 first,
                                 i64 count) const {
  const auto rounded = [&](double value) {
    return dtype == DType::Int32 ? value : static_cast<float>(value);
  };
  write_all(place, dtype, first, count, [&](i64 at) {
    double total = -0.0;
    int sender = 0;
    for (const int ranks : nodes) {
      double partial = -0.0;
      for (int i = 0; i < ranks; ++i) partial = rounded(partial + input_at(*this, sender++, at));
      total = rounded(total + partial);
    }
    return total;
  });
}

}  // namespace turnout::test
