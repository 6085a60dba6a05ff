#include "checkpoint/model.hpp"

#include <algorithm>
#include <span>

#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/values.hpp"

namespace turnout::test {
namespace {

using std::int64_t;
using Writer = Storage::Writer;

constexpr int kTopK = 2;

/// In NVFP4, the two halves of each matrix get global scales that are 10 times apart.
PlainWeight random_stack(Random& random, const WeightKind& kind, const Dims& shape, bool halves) {
  PlainWeight weight = random.weight(kind, shape);
  if (!weight.codes.global_scale) return weight;
  Values scales;
  for (const double scale : read(*weight.codes.global_scale)) {
    scales.insert(scales.end(), shape[1] / 2, scale);
    scales.insert(scales.end(), shape[1] / 2, halves ? scale / 10 : scale);
  }
  weight.codes.global_scale = make_array(DType::Float32, {shape[0], shape[1]}, scales);
  return weight;
}

/// The rows [begin, end) of one expert.
Codes matrix_of(const Codes& stack, int64_t expert, int64_t begin, int64_t end) {
  const auto cut = [&](const Tensor& tensor) {
    const Tensor rows = slice(slice(tensor, 0, expert, expert + 1), 1, begin, end);
    const Dims shape(std::span(rows.shape().begin() + 1, rows.shape().end()));
    return copy_to(Device::cpu(), Tensor(rows.data(), rows.dtype(), shape));
  };
  Codes matrix{cut(stack.codes)};
  if (stack.scales) matrix.scales = cut(*stack.scales);
  if (stack.global_scale) matrix.global_scale = cut(*stack.global_scale);
  return matrix;
}

/// One for a matrix, and one for each half of each matrix of a stack.
Array stored_global_scale(const Tensor& per_row, bool divides) {
  const Values rows = read(per_row);
  const bool stacked = per_row.rank() == 2;
  const auto step = static_cast<std::size_t>(per_row.shape()[-1] / (stacked ? 2 : 1));
  Values scales;
  for (std::size_t row = 0; row < rows.size(); row += step) {
    scales.push_back(divides ? 1 / rows[row] : rows[row]);
  }
  const Dims single = divides ? Dims{1} : Dims{};
  return make_array(DType::Float32, stacked ? Dims{kExperts, 2} : single, scales);
}

Array offset_words(const Tensor& codes) {
  Dims shape = codes.shape();
  shape[-1] /= 4;
  Array words(DType::Int32, shape);
  std::ranges::transform(read(codes), static_cast<std::uint8_t*>(words.data()),
                         [](double code) { return static_cast<std::uint8_t>(code + 128); });
  return words;
}

void store(Tensors& tensors, const std::string& module, const Codes& codes, Writer writer) {
  const auto add = [&](const char* suffix, const Array& array) {
    tensors.emplace(module + suffix, array);
  };
  if (codes.scales) add(".weight_scale", *codes.scales);
  if (writer == Writer::ModelOpt) {
    add(".weight", codes.codes);
    add(".weight_scale_2", stored_global_scale(*codes.global_scale, false));
    add(".input_scale", make_array(DType::Float32, {}, {0.01}));
  } else if (codes.global_scale) {
    add(".weight_packed", codes.codes);
    add(".weight_global_scale", stored_global_scale(*codes.global_scale, true));
    add(".input_global_scale", make_array(DType::Float32, {1}, {100}));
  } else if (writer == Writer::CompressedTensorsWords) {
    const Dims& shape = codes.codes.shape();
    add(".weight_packed", offset_words(codes.codes));
    add(".weight_shape", make_array(DType::Int64, {2}, Values(shape.end() - 2, shape.end())));
  } else {
    add(".weight", codes.codes);
  }
}

void store_experts(Tensors& tensors, const std::string& block, const Naming& naming,
                   const Codes& gate_up, const Codes& down, Writer writer) {
  if (!naming.up) {
    store(tensors, block + naming.gate, gate_up, writer);
    return store(tensors, block + naming.down, down, writer);
  }
  for (int64_t expert = 0; expert < kExperts; ++expert) {
    const std::string prefix = block + "experts." + std::to_string(expert) + ".";
    store(tensors, prefix + naming.gate, matrix_of(gate_up, expert, 0, kIntermediate), writer);
    store(tensors, prefix + *naming.up,
          matrix_of(gate_up, expert, kIntermediate, 2 * kIntermediate), writer);
    store(tensors, prefix + naming.down, matrix_of(down, expert, 0, kHidden), writer);
  }
}

std::string quantization_config(const Storage& storage) {
  if (storage.writer == Writer::ModelOpt) {
    return R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})";
  }
  const int group = storage.kind.group_size;
  const std::string weights =
      storage.kind.format == Format::Nvfp4
          ? R"({"type": "float", "num_bits": 4, "group_size": 16})"
          : json_object({{"type", in_quotes("int")},
                         {"num_bits", "8"},
                         {"group_size", group == kPerRow ? "null" : std::to_string(group)}});
  return json_object({{"quant_method", in_quotes("compressed-tensors")},
                      {"config_groups", R"({"group_0": {"weights": )" + weights + "}}"}});
}

}  // namespace

Model::Model(const Storage& storage, const Naming& naming)
    : router(random.array(DType::BFloat16, {kExperts, kHidden}, {}, 0.06)),
      gate_up(random_stack(random, storage.kind, {kExperts, 2 * kIntermediate, kHidden}, true)),
      down(random_stack(random, storage.kind, {kExperts, kHidden, kIntermediate}, false)),
      config{{"model_type", in_quotes(naming.model_type)},
             {"hidden_act", in_quotes("silu")},
             {"hidden_size", std::to_string(kHidden)},
             {naming.intermediate_key, std::to_string(kIntermediate)},
             {naming.experts_key, std::to_string(kExperts)},
             {"num_experts_per_tok", std::to_string(kTopK)},
             {"norm_topk_prob", "true"},
             {"num_hidden_layers", "2"}} {
  if (storage.writer != Writer::Plain) config["quantization_config"] = quantization_config(storage);
  const std::string first = "model.layers.0." + naming.block + ".";
  const std::string second = "model.layers.1." + naming.block + ".";
  tensors.emplace(second + naming.router + ".weight", router);
  store_experts(tensors, second, naming, gate_up.codes, down.codes, storage.writer);

  const PlainWeight other =
      random_stack(random, storage.kind, {kExperts, kHidden, kIntermediate}, false);
  tensors.emplace(first + naming.router + ".weight", router);
  store_experts(tensors, first, naming, gate_up.codes, other.codes, storage.writer);
}

void Model::save(const Folder& folder) const {
  folder.write("config.json", json_object(config));
  folder.write("model.safetensors", safetensors(tensors));
}

void Model::save_sharded(const Folder& folder) const {
  std::map<std::string, Tensors> shards;
  Members files;
  for (const auto& [name, tensor] : tensors) {
    std::string file = files.size() % 2 == 0 ? "b.safetensors" : "c.safetensors";
    if (name.starts_with("model.layers.0.")) file = "a.safetensors";
    shards[file].emplace(name, tensor);
    files[name] = in_quotes(file);
  }
  folder.write("config.json", json_object(config));
  folder.write("model.safetensors.index.json", json_object({{"weight_map", json_object(files)}}));
  for (const auto& [file, shard] : shards) folder.write(file, safetensors(shard));
}

::testing::AssertionResult Model::is_layer(const MoE& layer, const Routing& routing) const {
  constexpr int64_t kTokens = 8;
  const Device device = layer.device();
  const DType dtype = device.is_cuda() ? DType::BFloat16 : DType::Float32;
  const Array x = Random(3).array(dtype, {kTokens, kHidden}, device);
  const Array ids(DType::Int32, {kTokens, kTopK}, device);
  const Array weights(DType::Float32, {kTokens, kTopK}, device);
  const Array out(dtype, x.shape(), device);
  const Workspace workspace(layer.workspace_bytes(kTokens), device);
  layer.route(x, ids, weights, workspace.context());
  layer(x, out, workspace.context());
  const auto routed = matches_routing(ids, weights, reference_route(x, router, {kTopK, routing}));
  return routed ? matches_moe(out, reference_experts(x, gate_up, down, ids, weights)) : routed;
}

::testing::AssertionResult Model::loads(const Routing& routing) const {
  const Folder folder;
  save(folder);
  return is_layer(Checkpoint(folder.path()).moe(1), routing);
}

::testing::AssertionResult Model::is_refused(std::initializer_list<std::string_view> words) const {
  const Folder folder;
  save(folder);
  return fails_with(ErrorCode::Checkpoint, words, [&] { (void)Checkpoint(folder.path()).moe(1); });
}

}  // namespace turnout::test
