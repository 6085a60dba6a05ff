#include "checkpoint/importers/settings.hpp"

namespace turnout::checkpoint {
namespace {

void collect_strings(const Json& value, std::vector<std::string>& strings) {
  if (!value.excerpt().starts_with('[')) return strings.push_back(value.string());
  for (const Json& element : value.elements(kMaxJsonBytes)) collect_strings(element, strings);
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

void refuse_transforms(const Json& settings, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    const std::optional<Json> setting = settings.find(key);
    if (setting && setting->excerpt() != "{}" && setting->excerpt() != "false")
      setting->reject("changes what the weights compute, and Turnout does not apply it");
  }
}

bool is_mlx(const Json& settings) {
  return settings.excerpt().starts_with('{') && !settings.find("desc_act") &&
         settings.find("bits") && settings.find("group_size");
}

}  // namespace turnout::checkpoint
