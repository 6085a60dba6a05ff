#include "ops/router.hpp"

#include <cmath>
#include <vector>

#include "base/fail.hpp"
#include "base/float_bits.hpp"
#include "turnout/array.hpp"

namespace turnout::ops {
namespace {

/// Each part takes 8 of a float's 24 significant bits.
constexpr int kMaxParts = 3;

float element(const Tensor& contiguous, i64 index) {
  if (contiguous.dtype() == DType::Float32) {
    return static_cast<const float*>(contiguous.data())[index];
  }
  const u16 bits = static_cast<const u16*>(contiguous.data())[index];
  return contiguous.dtype() == DType::BFloat16 ? bf16_to_float(bits) : fp16_to_float(bits);
}

}  // namespace

Weight split_router(const Tensor& router, Stream stream) {
  const Array values(router.dtype(), router.shape());
  copy(router, values, stream);
  const i64 count = values.element_count();
  const i64 hidden = router.shape()[1];

  std::vector<u16> parts(static_cast<std::size_t>(kMaxParts * count));
  int parts_used = 1;
  for (i64 index = 0; index < count; ++index) {
    float rest = element(values, index);
    if (!std::isfinite(rest)) {
      fail(ErrorCode::InvalidArgument, "MoE: router[", index / hidden, ", ", index % hidden,
           "] is ", rest, ", but must be finite");
    }
    for (int part = 0; part < kMaxParts && rest != 0; ++part) {
      // Truncating leaves an exact remainder and, unlike rounding, cannot overflow.
      const auto leading = static_cast<u16>(bits_of(rest) >> 16);
      parts[static_cast<std::size_t>(part * count + index)] = leading;
      rest -= bf16_to_float(leading);
      if (part == parts_used) ++parts_used;
    }
  }
  const Tensor stacked(parts.data(), DType::BFloat16, {parts_used * router.shape()[0], hidden});
  return Weight::from_codes(Format::BFloat16, {stacked});
}

}  // namespace turnout::ops
