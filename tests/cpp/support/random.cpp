#include "support/random.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <numbers>

#include "support/values.hpp"

namespace turnout::test {
namespace {

Dims with_columns(Dims shape, std::int64_t columns) {
  shape[-1] = columns;
  return shape;
}

template <class Draw>
Array generate(DType dtype, const Dims& shape, Device device, Draw draw) {
  std::size_t count = 1;
  for (const std::int64_t extent : shape) count *= static_cast<std::size_t>(extent);
  Values values(count);
  std::ranges::generate(values, draw);
  return make_array(dtype, shape, values, device);
}

}  // namespace

int WeightKind::column_multiple() const {
  if (format == Format::Nvfp4) return 16;
  if (format == Format::Mxfp4 || format == Format::Mxfp8) return 32;
  return format != Format::Fp8 && group_size > 0 ? group_size : 1;
}

std::string WeightKind::name() const {
  std::string own(to_string(format));
  if (bits != 0) own += std::to_string(bits);
  if (group_size == 0) return own;
  const std::string group = group_size == kPerRow ? "row" : "g" + std::to_string(group_size);
  return own + "_" + (blocks ? "block" : group) + "_" + std::string(to_string(scale_dtype)) +
         (zero_points ? "_zeros" : "") + (reordered ? "_reordered" : "");
}

std::vector<WeightKind> affine_kinds() {
  return {{Format::Affine, 64, DType::BFloat16, false, false, 2},
          {Format::Affine, 128, DType::Float16, true, false, 2},
          kAffine3,
          {Format::Affine, 64, DType::Float32, true, false, 3},
          {Format::Affine, 32, DType::Float16, false, false, 4},
          {Format::Affine, 128, DType::Float16, false, false, 5},
          {Format::Affine, 32, DType::Float32, false, false, 6},
          {Format::Affine, 64, DType::BFloat16, false, false, 8},
          {Format::Affine, 32, DType::BFloat16, true, false, 8}};
}

std::vector<WeightKind> all_weight_kinds() {
  std::vector<WeightKind> kinds{kNvfp4,
                                kMxfp4,
                                kMxfp8,
                                kFp32,
                                kBf16,
                                kFp16,
                                kFp8,
                                {Format::Fp8, 128, DType::Float32},
                                {Format::Fp8, kPerRow, DType::BFloat16}};
  for (const int group_size : {32, 64, 128, kPerRow}) {
    for (const DType dtype : {DType::Float16, DType::BFloat16, DType::Float32}) {
      kinds.push_back({Format::W8, group_size, dtype});
      // Groups of 64 and 128 are decoded alike.
      if (group_size != 128) kinds.push_back({Format::W4, group_size, dtype, false});
      if (group_size != 64) kinds.push_back({Format::W4, group_size, dtype, true});
    }
  }
  for (const WeightKind& kind : affine_kinds()) kinds.push_back(kind);
  return kinds;
}

// SplitMix64.
std::uint64_t Random::bits() {
  std::uint64_t value = state_ += 0x9e3779b97f4a7c15U;
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9U;
  value = (value ^ value >> 27) * 0x94d049bb133111ebU;
  return value ^ value >> 31;
}

std::int64_t Random::integer(std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(bits() % static_cast<std::uint64_t>(high - low + 1));
}

double Random::uniform(double low, double high) {
  return low + (high - low) * static_cast<double>(bits() >> 11) * 0x1p-53;
}

double Random::normal() {
  const std::uint64_t draw = bits();
  double sum = 0;
  for (int shift = 0; shift < 64; shift += 16) sum += static_cast<std::uint16_t>(draw >> shift);
  return (sum / 0xffff - 2) * std::numbers::sqrt3;
}

Array Random::array(DType dtype, const Dims& shape, Device device, double deviation) {
  return generate(dtype, shape, device, [&] { return normal() * deviation; });
}

Array Random::column_orders(const Dims& shape) {
  const int64_t columns = shape[-1];
  Array orders(DType::Int32, shape.size() == 3 ? Dims{shape[0], columns} : Dims{columns});
  auto* const all = static_cast<int*>(orders.data());
  for (int64_t at = 0; at < orders.element_count(); ++at) {
    all[at] = static_cast<int>(at % columns);
    std::swap(all[at], all[at - integer(0, at % columns)]);
  }
  return orders;
}

PlainWeight Random::weight(const WeightKind& kind, const Dims& shape) {
  const double deviation = 1 / std::sqrt(std::max(1.0, static_cast<double>(shape[-1])));
  if (kind.format == Format::Nvfp4) return {kind.format, nvfp4_codes(shape, deviation)};
  if (kind.format == Format::Mxfp4) {
    return {kind.format,
            {bytes(DType::UInt8, with_columns(shape, shape[-1] / 2)), exponents(shape, deviation)}};
  }
  if (kind.format == Format::Mxfp8) {
    return {kind.format, {finite_e4m3(shape), exponents(shape, deviation / 32)}};
  }
  if (kind.group_size != 0) {
    Codes codes = float_scaled_codes(kind, shape, deviation);
    if (kind.reordered) codes.column_order = column_orders(shape);
    return {kind.format, codes};
  }
  DType dtype = kind.format == Format::BFloat16 ? DType::BFloat16 : DType::Float16;
  if (kind.format == Format::Float32) dtype = DType::Float32;
  return {kind.format, {array(dtype, shape, Device::cpu(), deviation)}};
}

Array Random::bytes(DType dtype, const Dims& shape) {
  Array result(dtype, shape);
  const auto count = static_cast<std::size_t>(result.element_count());
  for (std::size_t done = 0; done < count; done += 8) {
    const std::uint64_t draw = bits();
    std::memcpy(static_cast<std::byte*>(result.data()) + done, &draw,
                std::min(sizeof draw, count - done));
  }
  return result;
}

Codes Random::nvfp4_codes(const Dims& shape, double deviation) {
  constexpr double kCodeTimesScale = 600;  // The root mean square, for scales from 32 to 448.
  const auto scale_byte = [&] { return static_cast<double>(integer(0x60, 0x7e)); };
  const auto global_scale = [&] { return uniform(0.5, 1.5) * deviation / kCodeTimesScale; };
  return {bytes(DType::UInt8, with_columns(shape, shape[-1] / 2)),
          generate(DType::Float8E4M3, with_columns(shape, shape[-1] / 16), {}, scale_byte),
          generate(DType::Float32, shape.size() == 3 ? Dims{shape[0]} : Dims{}, {}, global_scale)};
}

Array Random::finite_e4m3(const Dims& shape) {
  return generate(DType::Float8E4M3, shape, {},
                  [&] { return static_cast<double>(integer(0, 0x7e) + 0x80 * integer(0, 1)); });
}

Array Random::exponents(const Dims& shape, double deviation) {
  const auto scale_byte = [&] {
    return static_cast<double>(127 + std::ilogb(deviation) + integer(-4, 0));
  };
  return generate(DType::UInt8, with_columns(shape, shape[-1] / 32), {}, scale_byte);
}

Codes Random::float_scaled_codes(const WeightKind& kind, const Dims& shape, double deviation) {
  const auto nibble = [&] { return static_cast<double>(integer(-8, 7)); };
  const auto unsigned_code = [&] { return static_cast<double>(integer(0, (1 << kind.bits) - 1)); };
  Codes codes = {kind.format == Format::W8 ? bytes(DType::Int8, shape) : Array(DType::Int8, {0})};
  double code_deviation = 74;
  if (kind.format == Format::W4) {
    codes.codes = generate(DType::Int8, shape, {}, nibble);
    code_deviation = 6;
  } else if (kind.format == Format::Affine) {
    codes.codes = generate(DType::UInt8, shape, {}, unsigned_code);
    code_deviation = 0.4 * (1 << kind.bits);
  } else if (kind.format == Format::Fp8) {
    codes.codes = finite_e4m3(shape);
    code_deviation = 100;
  }
  Dims groups = with_columns(
      shape, kind.group_size == kPerRow ? 1 : (shape[-1] + kind.group_size - 1) / kind.group_size);
  if (kind.blocks) groups[-2] = (shape[-2] + 127) / 128;
  codes.scales = generate(kind.scale_dtype, groups, {}, [&] {
    const double scale = uniform(0.25, 1.75) * deviation / code_deviation;
    // As the search gives them, W4's are of either sign.
    const bool is_negative = kind.format == Format::W4 && std::fmod(scale * 0x1p30, 2) < 1;
    return is_negative ? -scale : scale;
  });
  if (kind.format != Format::Affine) {
    if (kind.zero_points) codes.zero_points = generate(DType::Int8, groups, {}, nibble);
  } else if (kind.zero_points) {
    codes.zero_points = generate(DType::UInt8, groups, {}, unsigned_code);
  } else {
    codes.biases =
        generate(kind.scale_dtype, groups, {}, [&] { return uniform(-3, 0.5) * deviation; });
  }
  codes.bits = kind.bits;
  return codes;
}

}  // namespace turnout::test
