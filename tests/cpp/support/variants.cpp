#include "support/variants.hpp"

namespace turnout::test {

std::ostream& operator<<(std::ostream& stream, const Variant& variant) {
  return stream << variant.kind.name() << '_' << to_string(variant.dtype) << '_' << variant.tokens;
}

std::vector<Variant> variants(Device device, const std::vector<WeightKind>& kinds,
                              const std::vector<DType>& dtypes,
                              const std::vector<std::int64_t>& token_counts) {
  std::vector<Variant> all;
  for (const WeightKind& kind : kinds) {
    for (const DType dtype : dtypes) {
      if (device.is_cuda() && dtype == DType::Float32) continue;
      for (const std::int64_t tokens : token_counts) all.push_back({device, kind, dtype, tokens});
    }
  }
  return all;
}

void OnVariant::SetUp() {
  if (device().is_cuda()) TURNOUT_SKIP_WITHOUT_GPU();
}

}  // namespace turnout::test
