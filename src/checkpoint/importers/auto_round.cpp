// Intel's AutoRound: integers in GPTQ's or AWQ's packing. `extra_config` changes the scheme by
// module, and has names and regular expressions as its keys.
#include <algorithm>
#include <map>
#include <sstream>

#include "checkpoint/family.hpp"
#include "checkpoint/importers/k_first.hpp"

namespace turnout::checkpoint {

extern const Producer kAutoRound;

namespace {

constexpr auto kAutoRoundPackings = std::to_array<std::pair<std::string_view, Packing>>({
    {"auto", Packing::GptqV1},
    {"auto_round:auto_gptq", Packing::GptqV1},
    {"auto_round:gptq", Packing::GptqV1},
    {"auto_round", Packing::GptqV2},
    {"auto_round:gptqmodel", Packing::GptqV2},
    {"auto_round:auto_awq", Packing::Awq},
    {"auto_round:awq", Packing::Awq},
});

Packing auto_round_packing(const Json& settings) {
  std::optional<Json> format = settings.find("packing_format");
  if (!format) format = settings.find("backend");  // Its earlier name.
  if (!format) return Packing::GptqV1;
  for (const auto& [name, packing] : kAutoRoundPackings) {
    if (format->string() == name) return packing;
  }
  format->reject("is ", format->excerpt(), R"(, but only "auto_round", "auto_round:auto_gptq", )",
                 R"("auto_round:gptqmodel" and "auto_round:auto_awq" load)");
}

void require_plain_integers(const Json& settings) {
  const std::optional<Json> type = settings.find("data_type");
  if (type && !type->string().starts_with("int"))
    type->reject("is ", type->excerpt(), ", but of AutoRound's types only \"int\" loads");
}

class AutoRound final : public KFirstImporter {
 public:
  explicit AutoRound(const Json& settings)
      : KFirstImporter(kAutoRound, auto_round_packing(settings)) {
    require_plain_integers(settings);
    const Scheme usual = read_integer_scheme(settings, packing());
    allow(usual);
    for (const auto& [key, entry] : members_of(settings, "extra_config")) {
      std::optional<Scheme> scheme;
      if (entry.integer_or("bits", 1, 64, usual.bits) < 16) {
        refuse_transforms(entry);
        require_plain_integers(entry);
        allow(scheme.emplace(read_integer_scheme(entry, packing(), usual)));
      }
      if (key.find_first_of("*+?^$()[]{}|\\") == std::string_view::npos) {
        named_.emplace(key, scheme);
      } else {
        patterns_.push_back({concat(".*?(?:", key, ")"), entry, scheme});
      }
    }
    for (const char* key : {"block_name_to_quantize", "to_quant_block_names"}) {
      for (const std::string& names : strings_of(settings, key)) {
        std::istringstream list(names);
        for (std::string name; std::getline(list, name, ',');) blocks_.push_back(name);
      }
      if (!blocks_.empty()) break;
    }
  }

 private:
  [[nodiscard]] std::optional<Scheme> scheme_of(const ModuleName& module) const override {
    // A name may be that of a parent, such as a layer's `experts`.
    for (std::string name = module.name;; name.resize(name.rfind('.'))) {
      if (const auto entry = named_.find(name); entry != named_.end()) return entry->second;
      if (name.find('.') == std::string::npos) break;
    }
    if (const SchemeOverride* found = find_override(patterns_, module)) return found->scheme;
    const auto holds_it = [&](const std::string& block) { return module.name.starts_with(block); };
    const bool quantized =
        blocks_.empty() ? is_quantized_by_default(module.name)
                        : is_projection(module.name) && std::ranges::any_of(blocks_, holds_it);
    return quantized ? std::optional(schemes()[0]) : std::nullopt;
  }

  /// There may be a name for each matrix of each expert.
  std::map<std::string, std::optional<Scheme>> named_;
  std::vector<SchemeOverride> patterns_;
  std::vector<std::string> blocks_;
};

}  // namespace

const Producer kAutoRound = k_first_producer<AutoRound>("auto-round");

}  // namespace turnout::checkpoint
