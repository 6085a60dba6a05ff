// Sound files that describe something Turnout cannot run, or that contradict each other.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string>
#include <vector>

#include "checkpoint/model.hpp"
#include "support/checks.hpp"
#include "support/values.hpp"

namespace turnout::test {
namespace {

const std::string kBlock = "model.layers.1.mlp.";
const std::string kUp = kBlock + "experts.3.up_proj";
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

Array ones(DType dtype, const Dims& shape) {
  return make_array(dtype, shape, Values(Array(dtype, shape).element_count(), 1));
}

Model with_tensor(const Storage& storage, const std::string& name, const Array& tensor) {
  Model model(storage);
  model.tensors.insert_or_assign(name, tensor);
  return model;
}

std::string compressed_tensors(const std::string& members) {
  return R"({"quant_method": "compressed-tensors", )" + members + "}";
}

std::string with_weights(const std::string& scheme) {
  return compressed_tensors(R"("config_groups": {"g": {"weights": {)" + scheme + "}}}");
}

TEST(CheckpointRefusal, NamesTheKeyAndValueOfABadSetting) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"model_type", R"("llama")", "nemotron_h, olmoe, qwen2_moe"},
      {"model_type", "null", "is missing"},
      {"hidden_act", R"("gelu")", R"(is "gelu", but only "silu")"},
      {"hidden_size", R"("256")", R"(not "256")"},
      {"hidden_size", "0", "not 0"},
      {"swiglu_limit", "10", "in gpt_oss only"},
      {"swiglu_alpha", "1.5", "in gpt_oss only"},
      {"moe_intermediate_size", "null", "is missing"},
      {"num_experts", "null", "is missing"},
      {"num_experts", "1000000", "not 1000000"},
      {"num_experts_per_tok", "5", "from 1 to 4, not 5"},
      {"norm_topk_prob", R"("false")", "must be true or false"},
      {"decoder_sparse_step", "0", "not 0"},
      {"mlp_only_layers", "1", "must be a list"},
      {"quantization_config", "[]", "must be an object"},
      {"quantization_config", R"({"quant_method": "hqq"})", R"(quant_method is "hqq")"},
      {"quantization_config", R"({"quant_method": "gptq", "bits": 5})", "has bits 5"},
      {"quantization_config", R"({"quant_method": "awq", "version": "gemv"})", R"(is "gemv")"},
      {"quantization_config", R"({"bits": 7, "group_size": 64})", "has bits 7"},
      {"quantization", R"({"bits": 7, "group_size": 64})", "has bits 7"},
      {"quantization_config", R"({"quant_method": "fp8", "weight_block_size": [64, 64]})",
       "[64,64]"},
      {"quantization_config", R"({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"})",
       R"(quant_algo is "NVFP4_AWQ")"},
      {"quantization_config", compressed_tensors(R"("transform_config": {"config_groups": {}})"),
       "transform_config changes"},
      {"quantization_config",
       compressed_tensors(R"("sparsity_config": {"format": "sparse-24-bitmask"})"),
       "sparse-24-bitmask"},
  };
  const Model sound;
  for (const auto& [key, value, cause] : cases) {
    Model model = sound;
    model.config[key] = value;
    EXPECT_TRUE(model.is_refused({"config.json", key, cause})) << key << ": " << value;
  }
}

TEST(CheckpointRefusal, NamesAGroupedRouterThatCannotWork) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"n_group", "3", "4 experts do not form"},
      {"topk_group", "2", "from 1 to 1, not 2"},
      {"routed_scaling_factor", "Infinity", "must be a positive number"},
      {"scoring_func", R"("softmax")", R"(only "sigmoid")"},
  };
  for (const auto& [key, value, cause] : cases) {
    Model model;
    model.config["model_type"] = in_quotes("glm4_moe");
    model.config[key] = value;
    EXPECT_TRUE(model.is_refused({"config.json", key, cause}));
  }
}

TEST(CheckpointRefusal, TakesZeroPointsOfZeroOnly) {
  const std::string name = kUp + ".weight_zero_point";
  const Storage int8 = {Storage::Writer::CompressedTensors, kW8};
  EXPECT_TRUE(with_tensor(int8, name, make_array(DType::Int8, {2}, {0, 0})).loads());
  EXPECT_TRUE(with_tensor(int8, name, make_array(DType::Int8, {2}, {0, 3})).is_refused({name}));
  EXPECT_TRUE(with_tensor(kPackedW8, name, make_array(DType::Int32, {1}, {0})).is_refused({name}));
}

TEST(CheckpointRefusal, StillGivesTheWeightsOfAnUnknownFamily) {
  Model model(kModelOpt);
  model.config["model_type"] = in_quotes("llama");
  const Folder folder;
  model.save(folder);
  EXPECT_EQ(Checkpoint(folder.path()).weight(kUp).shape(), (Dims{kIntermediate, kHidden}));
}

TEST(CheckpointRefusal, NamesAnyMissingTensor) {
  for (const Storage& storage : {Storage{}, kModelOpt, kPackedNvfp4, kPackedW8}) {
    const Model whole(storage);
    for (const auto& [name, tensor] : whole.tensors) {
      const bool needed = name.starts_with(kUp + ".weight") || name == kBlock + "gate.weight" ||
                          name.starts_with(kBlock + "experts.0.gate_proj.weight");
      if (!needed) continue;
      Model model = whole;
      model.tensors.erase(name);
      EXPECT_TRUE(model.is_refused({"has no tensor '" + name + "'"}));
    }
  }
}

TEST(CheckpointRefusal, ComparesShapesWithTheConfig) {
  Model model;
  model.config["moe_intermediate_size"] = "64";
  EXPECT_TRUE(model.is_refused({"experts.0.gate_proj", "[128, 256]", "calls for [64, 256]"}));
  model = Model();
  model.config["num_experts"] = "3";
  EXPECT_TRUE(model.is_refused({"gate.weight", "[4, 256]", "calls for [3, 256]"}));
  EXPECT_TRUE(with_tensor({}, kUp + ".weight", ones(DType::BFloat16, {kHidden, kIntermediate}))
                  .is_refused({kUp, "[256, 128]", "calls for [128, 256]"}));
  EXPECT_TRUE(with_tensor({}, kUp + ".weight", ones(DType::BFloat16, {kHidden}))
                  .is_refused({kUp, "[256]", "[N,K]"}));
}

TEST(CheckpointRefusal, ChecksTheShapesAndTypesOfScales) {
  const std::string scale = kUp + ".weight_scale";
  EXPECT_TRUE(with_tensor(kModelOpt, scale, ones(DType::Float8E4M3, {kIntermediate, 8}))
                  .is_refused({scale, "[128, 8]", "one scale per 16"}));
  EXPECT_TRUE(with_tensor(kModelOpt, scale, ones(DType::Float16, {kIntermediate, 16}))
                  .is_refused({scale, "F16", "float8_e4m3"}));
  EXPECT_TRUE(with_tensor(kModelOpt, scale + "_2", ones(DType::Float32, {3}))
                  .is_refused({scale + "_2", "[3]", "one global scale"}));
  EXPECT_TRUE(with_tensor(kPackedW8, scale, ones(DType::Float16, {kIntermediate, 16}))
                  .is_refused({scale, "[128, 16]", "32, 64 or 128"}));
  EXPECT_TRUE(with_tensor(kPackedW8, scale, ones(DType::Float16, {kIntermediate, 4}))
                  .is_refused({kUp, "groups of 64", "no such scheme"}));
}

TEST(CheckpointRefusal, NamesAValueThatIsNotFinite) {
  const Model nvfp4(kModelOpt);
  static_cast<std::uint8_t*>(nvfp4.tensors.at(kUp + ".weight_scale").data())[16 * 5 + 2] = 0x7f;
  EXPECT_TRUE(nvfp4.is_refused({kUp + ".weight_scale", "[5, 2]", "NaN"}));
  EXPECT_TRUE(
      with_tensor(kModelOpt, kUp + ".weight_scale_2", make_array(DType::Float32, {}, {kNan}))
          .is_refused({kUp + ".weight_scale_2", "NaN"}));
  EXPECT_TRUE(
      with_tensor(kPackedNvfp4, kUp + ".weight_global_scale", make_array(DType::Float32, {1}, {0}))
          .is_refused({kUp + ".weight_global_scale", "is 0"}));

  const Model dense;
  static_cast<std::uint16_t*>(dense.tensors.at(kUp + ".weight").data())[kHidden + 9] = 0x7f80;
  const Folder folder;
  dense.save(folder);
  EXPECT_TRUE(fails_with(ErrorCode::Checkpoint, {kUp, "[1, 9]", "inf"}, [&] {
    (void)Checkpoint(folder.path()).moe(1, {.quantize = Format::Nvfp4});
  }));
  static_cast<std::uint16_t*>(dense.router.data())[7] = 0x7fc0;
  EXPECT_TRUE(dense.is_refused({"gate.weight", "NaN at element 7"}));
}

TEST(CheckpointRefusal, NamesAScaleOfZeroUnlessTheCodesAreZeroToo) {
  const std::string global = kUp + ".weight_scale_2";
  const Model model = with_tensor(kModelOpt, global, make_array(DType::Float32, {}, {0}));
  EXPECT_TRUE(model.is_refused({global, "is 0"}));
  const Array& codes = model.tensors.at(kUp + ".weight");
  std::memset(codes.data(), 0x80, codes.element_count());  // Zeros of both signs.
  const Folder folder;
  model.save(folder);
  EXPECT_EQ(read(Checkpoint(folder.path()).weight(kUp).dequantize()),
            Values(kIntermediate * kHidden, 0));

  const std::string scale = kUp + ".weight_scale";
  const Model integers(kPackedW8);
  const Array& scales = integers.tensors.at(scale);
  std::memset(scales.data(), 0, scales.element_count() * size_of(scales.dtype()));
  EXPECT_TRUE(integers.is_refused({scale, "is 0"}));
}

TEST(CheckpointRefusal, IgnoresNoTensorThatChangesTheResult) {
  for (const std::string& name :
       {kUp + ".pre_quant_scale", kUp + ".weight_g_idx", kUp + ".weight_zero_point", kUp + ".bias",
        kUp + ".svdquant_lora_a", kBlock + "gate.e_score_correction_bias",
        kBlock + "shared_expert.up_proj.weight", kBlock + "experts.4.up_proj.weight"}) {
    EXPECT_TRUE(with_tensor(kModelOpt, name, ones(DType::Float32, {1}))
                    .is_refused({name, "would change the result"}));
  }
  const Folder folder;
  with_tensor(kModelOpt, kUp + ".pre_quant_scale", ones(DType::Float32, {kHidden})).save(folder);
  EXPECT_TRUE(fails_with(ErrorCode::Checkpoint, {"pre_quant_scale"},
                         [&] { (void)Checkpoint(folder.path()).weight(kUp); }));
}

TEST(CheckpointRefusal, FindsATensorThatTheIndexLeavesOut) {
  const Folder folder;
  Model(kModelOpt).save_sharded(folder);
  const std::string index = folder.read("model.safetensors.index.json");
  // Its name comes last, so that every other tensor stays in its shard.
  with_tensor(kModelOpt, kBlock + "shared_expert_gate.weight", ones(DType::Float32, {1, kHidden}))
      .save_sharded(folder);
  folder.write("model.safetensors.index.json", index);
  EXPECT_TRUE(fails_with(ErrorCode::Checkpoint, {"shared_expert_gate"},
                         [&] { (void)Checkpoint(folder.path()).moe(1); }));
}

TEST(CheckpointRefusal, NeedsTheConfigToAgreeWithTheTensors) {
  Model model(kModelOpt);
  model.config.erase("quantization_config");
  EXPECT_TRUE(
      model.is_refused({"is U8", "modelopt", "quant_method is none", "hf_quant_config.json"}));
  model = Model(kPackedNvfp4);
  model.config = Model(kModelOpt).config;
  EXPECT_TRUE(model.is_refused({"compressed-tensors", "quant_method is modelopt"}));
  model = Model(kPackedW8);
  for (const char* setting : {R"("symmetric": false)", R"("actorder": "group")"}) {
    model.config["quantization_config"] =
        with_weights(std::string(R"("num_bits": 8, "group_size": 32, )") + setting);
    EXPECT_TRUE(model.is_refused({"no such scheme free of actorder"})) << setting;
  }
}

TEST(CheckpointRefusal, NamesAFormatThatDoesNotLoad) {
  EXPECT_TRUE(
      with_tensor(kPackedW8, kUp + ".weight_packed", ones(DType::Int32, {kIntermediate, 24}))
          .is_refused({kUp, "24 words", "only 8-bit and pairs of 4-bit"}));
  EXPECT_TRUE(with_tensor({}, kUp + ".weight", ones(DType::Float8E4M3, {kIntermediate, kHidden}))
                  .is_refused({kUp, "8-bit float", "no such scheme"}));
  EXPECT_TRUE(
      with_tensor(kPackedNvfp4, kUp + ".weight_scale", ones(DType::UInt8, {kIntermediate, 8}))
          .is_refused({kUp, "4-bit float with groups of 32", "no such scheme"}));
}

TEST(CheckpointRefusal, NamesAnExpertStoredUnlikeTheOthers) {
  Model model =
      with_tensor(kModelOpt, kUp + ".weight", ones(DType::BFloat16, {kIntermediate, kHidden}));
  model.tensors.erase(kUp + ".weight_scale");
  model.tensors.erase(kUp + ".weight_scale_2");
  EXPECT_TRUE(model.is_refused({kUp, "unquantized BF16", "experts.0.gate_proj", "nvfp4"}));
}

}  // namespace
}  // namespace turnout::test
