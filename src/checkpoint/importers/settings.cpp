#include "checkpoint/importers/settings.hpp"

namespace turnout::checkpoint {
namespace {

void collect_strings(const Json& value, std::vector<std::string>& strings) {
  if (!value.excerpt().starts_with('[')) return strings.push_back(value.string());
  for (const Json& element : value.elements(kMaxJsonBytes)) collect_strings(element, strings);
}

void refuse_if_set(const Json& settings, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    const std::optional<Json> setting = settings.find(key);
    if (setting && setting->excerpt() != "{}" && setting->excerpt() != "false")
      setting->reject("changes what the weights compute, and Turnout does not apply it");
  }
}

}  // namespace

std::string in_upper_case(std::string name) {
  for (char& letter : name) {
    if (letter >= 'a' && letter <= 'z') letter = static_cast<char>(letter - 'a' + 'A');
  }
  return name;
}

std::vector<std::pair<std::string_view, Json>> members_of(const Json& settings,
                                                          std::string_view key) {
  const std::optional<Json> member = settings.find(key);
  if (!member) return {};
  return member->members();
}

std::vector<std::string> strings_of(const Json& settings, std::string_view key) {
  std::vector<std::string> strings;
  if (const std::optional<Json> member = settings.find(key)) collect_strings(*member, strings);
  return strings;
}

void refuse_transforms(const Json& settings) {
  refuse_rotations(settings);
  refuse_if_set(settings, {"transform_config", "moe_sparsity_config", "hadamard_config", "rotation",
                           "adapter"});
}

void refuse_rotations(const Json& config) {
  refuse_if_set(config, {"rotation_config"});
  // SpinQuant's other rotations are folded into the weights, or cancel in attention.
  const std::optional<Json> spins = config.find("spinquant_config");
  if (!spins) return;
  refuse_if_set(*spins, {"r4"});
  if (spins->boolean_or("r1", false)) refuse_if_set(*spins, {"online_r1_rotation"});
}

bool is_mlx(const Json& settings) {
  return settings.excerpt().starts_with('{') && !settings.find("desc_act") &&
         settings.find("bits") && settings.find("group_size");
}

}  // namespace turnout::checkpoint
