// AWQ as AutoAWQ's "gemm" version stores it. Its activation scales are folded into the weights.
#include <algorithm>

#include "checkpoint/importers/k_first.hpp"

namespace turnout::checkpoint {

extern const Producer kAwq;

namespace {

class Awq final : public KFirstImporter {
 public:
  explicit Awq(const Json& settings) : KFirstImporter(kAwq, Packing::Awq), settings_(settings) {
    // Other versions have tensors of the same names in other orders.
    for (const char* key : {"version", "format", "checkpoint_format"}) {
      const std::optional<Json> version = settings.find(key);
      if (version && in_upper_case(version->string()) != "GEMM")
        version->reject("is ", version->excerpt(), ", but of AWQ's versions only \"gemm\" loads");
    }
    if (settings.string_or("backend", "") == "llm-awq")
      settings.at("backend").reject("is \"llm-awq\", but only AutoAWQ's packing loads");
    // Quark may pack a word's outputs in their natural order.
    std::optional<Json> method = settings.find("pack_method");
    if (!method) method = settings.find("export").value_or(settings).find("pack_method");
    if (method && method->string() != "reorder")
      method->reject("is ", method->excerpt(), R"(, but only "reorder", AutoAWQ's packing, loads)");
    allow(read_integer_scheme(settings, Packing::Awq, {"int", 4, 128, true}));
  }

 private:
  [[nodiscard]] std::optional<Scheme> scheme_of(const ModuleName& module) const override {
    const auto is_in_name = [&](const Json& part) {
      return module.name.find(part.string()) != std::string::npos;
    };
    if (!is_quantized_by_default(module.name) ||
        std::ranges::any_of(settings_.list("modules_to_not_convert"), is_in_name))
      return std::nullopt;
    return schemes()[0];
  }

  Json settings_;
};

}  // namespace

const Producer kAwq = k_first_producer<Awq>("awq");

}  // namespace turnout::checkpoint
