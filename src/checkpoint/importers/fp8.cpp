// FP8 in 128x128 blocks, as DeepSeek and Qwen publish it, or with one scale per tensor.
#include "checkpoint/family.hpp"
#include "checkpoint/importers/describer.hpp"
#include "checkpoint/importers/importer.hpp"

namespace turnout::checkpoint {

extern const Producer kFineGrainedFp8;

namespace {

int block_size(const Json& settings) {
  const std::optional<Json> block = settings.find("weight_block_size");
  if (block && !is_fp8_block(*block))
    block->reject("is ", block->excerpt(), ", but only blocks of [128, 128] load");
  return block ? kFp8Block : 0;
}

/// GPTQModel writes this layout too, with a `weight_scale_inv` that may really be an inverse.
void require_multipliers(const Json& settings) {
  const std::optional<Json> meaning = settings.find("weight_scale_semantics");
  if (meaning && in_upper_case(meaning->string()) != "MULTIPLIER")
    meaning->reject("is ", meaning->excerpt(), ", but only FP8 scales that multiply load");
}

class FineGrainedFp8 final : public Importer {
 public:
  explicit FineGrainedFp8(const Json& settings)
      : Importer(kFineGrainedFp8, {{"float", 8, block_size(settings)}}), settings_(settings) {
    require_multipliers(settings);
    if (!settings.find("weight_scale_semantics")) return;
    for (const auto& [pattern, entry] : members_of(settings, "dynamic")) {
      if (pattern.starts_with("-:")) continue;
      require_multipliers(entry);
      static_cast<void>(block_size(entry));  // Other blocks may give the scales the same shape.
    }
  }

  [[nodiscard]] Declaration declare(const ModuleName& module) const override {
    // Configs need not list the head, the embeddings or the routers.
    if (module.name.ends_with("lm_head") || !is_projection(module.name) ||
        module.is_listed(settings_, {"modules_to_not_convert", "ignored_layers"}))
      return {};
    check_supported(module.name);
    const int block = block_size(settings_);
    Declaration declared = {
        Format::Fp8,
        block > 0 ? block : kPerRow,
        false,
        {{"weight", DType::Float8E4M3, 1, 1},
         {block > 0 ? "weight_scale_inv" : "weight_scale", DType::Float32, block, block}}};
    if (settings_.string_or("activation_scheme", "") == "static")
      declared.tensors.push_back({"input_scale", DType::Float32});
    return declared;
  }

 private:
  void check_supported(const std::string& module) const override {
    if (module.find(".experts.") == std::string::npos && !module.ends_with(".experts")) return;
    for (const char* key : {"expert_dtype", "store_dtype"}) {
      const std::optional<Json> type = settings_.find(key);
      if (type && type->string().ends_with("fp4")) {
        type->reject("is ", type->excerpt(),
                     ", but under this quant_method only experts in FP8 load");
      }
    }
  }

  void recognize(Describer& describer) const override {
    if (describer.codes.dtype == DType::Float8E4M3) return describer.take_fp8("scale_inv");
    describer.take_unquantized();
  }

  Json settings_;
};

}  // namespace

const Producer kFineGrainedFp8 = {.quant_method = "fp8",
                                  .open = make_importer<FineGrainedFp8>,
                                  .companions = {"weight_scale", "_scale_inv"}};

}  // namespace turnout::checkpoint
