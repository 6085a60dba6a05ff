#include "checkpoint/importers/stored_weight.hpp"

#include <algorithm>
#include <span>
#include <string_view>

#include "checkpoint/importers/stored_matrix.hpp"
#include "quant/formats.hpp"

namespace turnout::checkpoint {
namespace {

/// Activations and the KV cache stay 16-bit, so their scales are not needed.
constexpr auto kActivations = std::to_array<std::string_view>(
    {"input", "output", "q", "k", "v", "kv", "kv_cache", "prob", "prob_output"});
constexpr auto kActivationParameters = std::to_array<std::string_view>(
    {"_scale", "_global_scale", "_zero_point", "_quantizer._amax", "_bmm_quantizer._amax"});

}  // namespace

bool StoredWeight::leaves_unused(const NamedTensor& tensor) const {
  return std::ranges::count(tensors(), &tensor) == 0 && !tensor.name.ends_with("bias");
}

std::string StoredWeight::describe() const {
  if (!is_quantized()) return std::string(to_string(*codes->dtype));
  std::string name(to_string(format));
  if (format != Format::Fp8 && !quant::info_of(format).has_free_groups()) return name;
  if (bits != 0) name += std::to_string(bits);
  const std::string groups = concat(format == Format::Fp8 ? "blocks of " : "group ", group_size);
  return name + " (" + (group_size == kPerRow ? "no groups" : groups) +
         (zero_points != nullptr ? ", zero points)" : ")");
}

bool is_all_zero(const NamedTensor& tensor) {
  const Array values = contiguous_on(Device::cpu(), tensor.read(std::nullopt));
  const std::span bytes(static_cast<const u8*>(values.data()),
                        static_cast<std::size_t>(values.element_count()) * size_of(values.dtype()));
  return std::ranges::count(bytes, 0) == std::ssize(bytes);
}

bool is_for_activations(std::string_view name) {
  const auto last_word = [](std::string_view text) { return text.substr(text.rfind('.') + 1); };
  const auto is_parameter = [&](std::string_view end) {
    if (!name.ends_with(end)) return false;
    const std::string_view owner = last_word(name.substr(0, name.size() - end.size()));
    // Those of stacked experts follow the stack's name.
    return std::ranges::count(kActivations, owner) > 0 || owner.ends_with("_proj_input") ||
           owner.ends_with("activation");
  };
  return std::ranges::any_of(kActivationParameters, is_parameter) || last_word(name) == "k_bias" ||
         last_word(name) == "v_bias";
}

bool is_harmless(const NamedTensor& unused) {
  // Zero points that are packed into words are offset, so zero bytes do not mean zero.
  if (unused.name.ends_with(".weight_zero_point"))
    return unused.dtype && unused.dtype != DType::Int32 && is_all_zero(unused);
  if (unused.name.ends_with(".bias")) return unused.dtype && is_all_zero(unused);
  return is_for_activations(unused.name);
}

void refuse_unless_harmless(const NamedTensor& unused) {
  if (!is_harmless(unused)) unused.reject("would change the result, and Turnout does not apply it");
}

}  // namespace turnout::checkpoint
