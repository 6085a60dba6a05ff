// GPTQ as AutoGPTQ, GPTQModel and Optimum store it. `dynamic` changes the scheme by module.
#include <algorithm>

#include "checkpoint/importers/k_first.hpp"

namespace turnout::checkpoint {

extern const Producer kGptq;

namespace {

Packing gptq_packing(const Json& settings) {
  if (settings.boolean_or("is_marlin_format", false))
    settings.at("is_marlin_format").reject("is true, but Marlin's packing does not load");
  std::optional<Packing> packing;
  for (const char* key : {"checkpoint_format", "format"}) {
    const std::optional<Json> format = settings.find(key);
    if (!format) continue;
    const std::string name = in_upper_case(format->string());
    if (name != "GPTQ" && name != "GPTQ_V2")
      format->reject("is ", format->excerpt(), R"(, but only "gptq" and "gptq_v2" load)");
    const Packing named = name == "GPTQ" ? Packing::GptqV1 : Packing::GptqV2;
    if (packing && packing != named)
      format->reject("is ", format->excerpt(), ", which contradicts checkpoint_format");
    packing = named;
  }
  return packing.value_or(Packing::GptqV1);
}

bool gptq_may_reorder(const Json& settings) {
  const auto has_desc_act = [](const Json& part) { return part.boolean_or("desc_act", false); };
  const auto entry_has_it = [&](const auto& entry) {
    return !entry.first.starts_with("-:") && has_desc_act(entry.second);
  };
  return !settings.boolean_or("static_groups", false) &&
         (has_desc_act(settings) ||
          std::ranges::any_of(members_of(settings, "dynamic"), entry_has_it));
}

class Gptq final : public KFirstImporter {
 public:
  explicit Gptq(const Json& settings)
      : KFirstImporter(kGptq, gptq_packing(settings), gptq_may_reorder(settings)),
        head_(settings.boolean_or("lm_head", false)),
        chosen_(strings_of(settings, "modules_in_block_to_quantize")) {
    const Scheme usual = read_integer_scheme(settings, packing());
    allow(usual);
    for (const auto& [key, entry] : members_of(settings, "dynamic")) {
      if (key.starts_with("-:")) {
        skipped_.emplace_back(key.substr(2));
        continue;
      }
      refuse_transforms(entry);
      const Scheme scheme = read_integer_scheme(entry, packing(), usual);
      allow(scheme);
      overrides_.push_back({std::string(key.substr(key.starts_with("+:") ? 2 : 0)), entry, scheme});
    }
  }

 private:
  [[nodiscard]] bool is_candidate(const std::string& module) const {
    if (module.ends_with("lm_head")) return head_;
    if (chosen_.empty()) return is_quantized_by_default(module);
    return std::ranges::any_of(
        chosen_, [&](const std::string& end) { return ("." + module).ends_with("." + end); });
  }

  [[nodiscard]] std::optional<Scheme> scheme_of(const ModuleName& module) const override {
    if (!is_candidate(module.name) || std::ranges::any_of(skipped_, module.matches))
      return std::nullopt;
    const SchemeOverride* found = find_override(overrides_, module);
    return found != nullptr ? found->scheme : schemes()[0];
  }

  bool head_;
  std::vector<std::string> chosen_;
  std::vector<std::string> skipped_;  ///< Patterns, which win over the overrides.
  std::vector<SchemeOverride> overrides_;
};

}  // namespace

const Producer kGptq = k_first_producer<Gptq>("gptq");

}  // namespace turnout::checkpoint
