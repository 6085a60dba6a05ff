#include "checkpoint/write/model_writer.hpp"

#include <algorithm>
#include <utility>

#include "checkpoint/family.hpp"
#include "checkpoint/model_folder.hpp"
#include "checkpoint/quantizing.hpp"
#include "moe/buffers.hpp"
#include "weight/weight_data.hpp"

namespace turnout::checkpoint {
namespace {

bool is_gated(const Experts& experts) {
  return experts.activation().kind != Activation::Kind::Relu2;
}

}  // namespace

ModelWriter::ModelWriter(std::string config)
    : config_text_(std::move(config)), config_(Json::parse(config_text_, kConfigFile)) {}

void ModelWriter::add_tensor(PlannedTensor tensor, std::function<void(const TensorSink&)> fill) {
  modules_.add_plain(tensor.name, tensor.shape);
  const i64 bytes = tensor.bytes;
  jobs_.push_back(
      {{std::move(tensor)}, bytes, [fill = std::move(fill)](std::span<const TensorSink> sinks) {
         fill(sinks[0]);
       }});
}

void ModelWriter::add_floats(const std::string& name, const Array& values, const Dims& shape,
                             i64 first) {
  const std::span floats(static_cast<const float*>(values.data()) + first,
                         shape[0] * (shape.size() == 2 ? shape[1] : 1));
  // transformers may keep a quantized checkpoint's dtypes, so these get the model's if it is exact.
  const std::optional<DType> dtype = declared_dtype(config_);
  const quant::ScaleType half =
      dtype == DType::Float16 ? quant::ScaleType::Float16 : quant::ScaleType::BFloat16;
  const bool narrows = dtype && std::ranges::all_of(floats, [&](float value) {
                         return quant::load_scale(half, quant::scale_bits(half, value), 1) == value;
                       });
  const char* narrow_name = dtype == DType::Float16 ? "F16" : "BF16";
  const i64 bytes = std::ssize(floats) * (narrows ? 2 : 4);
  add_tensor({name, narrows ? narrow_name : "F32", shape, bytes},
             [values, floats, bytes, narrows, half](const TensorSink& sink) {
               if (!narrows) return sink.write(0, bytes, floats.data());
               std::vector<u16> halves(floats.size());
               std::ranges::transform(floats, halves.begin(),
                                      [&](float value) { return quant::scale_bits(half, value); });
               sink.write(0, bytes, halves.data());
             });
}

Weight ModelWriter::on_host(const Weight& weight) {
  using detail::WeightData;
  if (!last_copy_ || &WeightData::of(last_copy_->first) != &WeightData::of(weight)) {
    last_copy_.reset();
    last_copy_.emplace(weight, weight.to(Device::cpu()));
  }
  return last_copy_->second;
}

void ModelWriter::add_rows(const std::string& module, const Weight& weight, i64 first, i64 rows) {
  PackedMatrix matrix(module, {[this, weight] { return on_host(weight); }, first, rows},
                      declared_dtype(config_));
  if (matrix.is_quantized()) {
    modules_.quantized.push_back({module, matrix.layout});
    quantized_.push_back(std::move(matrix));
  } else {
    modules_.add_plain(module + ".weight", {rows, matrix.layout.columns});
    jobs_.push_back(matrix.unquantized_job());
  }
}

void ModelWriter::add_matrix(const std::string& module, const Weight& weight) {
  if (weight.shape().size() != 2) {
    fail(ErrorCode::InvalidArgument, '\'', without_controls(module), "': is a stack ",
         weight.shape(), ", but the layouts hold only matrices");
  }
  add_rows(module, weight, 0, weight.shape()[0]);
}

void ModelWriter::add_routed(const std::string& module, const Experts& experts,
                             const std::optional<Array>& first_bias,
                             const std::optional<Array>& down_bias) {
  const detail::ExpertsData::Contents& contents = detail::ExpertsData::of(experts).contents;
  const auto [gate, up, down] = expert_names(config_);
  // A weight's matrices follow each other, so that it is copied to the host once.
  const auto add = [&](const std::vector<std::string_view>& names, const Weight& weight, i64 rows,
                       const std::optional<Array>& bias) {
    const i64 count = std::ssize(names);
    for (i64 matrix = 0; matrix < experts.num_experts() * count; ++matrix) {
      const std::string own = concat(module, '.', matrix / count, '.', names[matrix % count]);
      add_rows(own, weight, matrix * (weight.shape()[1] / count), rows);
      if (bias) add_floats(own + ".bias", *bias, {rows}, matrix * rows);
    }
  };
  add(is_gated(experts) ? std::vector{gate, up} : std::vector{up}, contents.first,
      experts.intermediate_size(), first_bias);
  add({down}, contents.down, experts.hidden_size(), down_bias);
}

void ModelWriter::add_experts(const std::string& module, const Experts& experts) {
  const detail::LayerExtras biases = detail::arguments_of(experts).biases;
  add_routed(module, experts, biases.gate_up_bias, biases.down_bias);
}

void ModelWriter::add_layer(const std::string& decoder_layer, const MoE& layer) {
  const Architecture architecture = read_architecture(config_);
  const BlockStorage& storage = architecture.storage;
  const detail::LayerArguments arguments = detail::arguments_of(layer);
  const detail::LayerExtras& extras = arguments.extras;
  const Experts& experts = layer.parts().second;
  const auto& shared = detail::ExpertsData::of(experts).contents.shared;
  const i64 shared_width = shared ? shared->down.shape()[-1] : 0;
  const MoEOptions& options = layer.options();
  if (storage.blocks.empty() || architecture.experts != layer.num_experts() ||
      architecture.options.top_k != options.top_k ||
      architecture.options.routing.renormalize != options.routing.renormalize ||
      architecture.options.routing.scale != options.routing.scale ||
      architecture.shared_intermediate != shared_width) {
    fail(ErrorCode::InvalidArgument, '\'', without_controls(decoder_layer),
         "': its MoE block is not the one that the model's config describes");
  }

  const std::string block = concat(decoder_layer, '.', storage.blocks[0], '.');
  const std::string router = block + storage.routers[0];
  const i64 count = layer.num_experts();
  const i64 hidden = layer.hidden_size();
  add_floats(router + ".weight", arguments.router, {count, hidden});
  if (extras.router_bias) add_floats(router + ".bias", *extras.router_bias, {count});
  if (extras.selection_bias)
    add_floats(concat(block, storage.selection_bias), *extras.selection_bias, {count});
  add_routed(block + "experts", experts, extras.gate_up_bias, extras.down_bias);
  if (!shared) return;
  const std::string name = concat(block, storage.shared);
  const bool gated = is_gated(experts);
  if (gated) add_rows(name + ".gate_proj", shared->first, 0, shared_width);
  add_rows(name + ".up_proj", shared->first, gated ? shared->first.shape()[-2] / 2 : 0,
           shared_width);
  add_rows(name + ".down_proj", shared->down, 0, hidden);
  if (extras.shared_gate) add_floats(name + "_gate.weight", *extras.shared_gate, {1, hidden});
}

std::string ModelWriter::write(const Path& out, const std::map<std::string, std::string>& files,
                               i64 shard_bytes, const Progress& progress) {
  modules_.add_tied_head();
  const OutputLayout& layout = layout_for_all(quantized_);
  std::vector<Job> jobs = jobs_;
  for (const PackedMatrix& matrix : quantized_) jobs.push_back(layout.job(matrix));
  std::string config = without_quantization(config_text_);
  if (!quantized_.empty()) {
    const std::string settings = layout.settings(modules_, config_);
    config = with_member(config, "quantization_config", settings);
    if (!layout.second_key.empty()) config = with_member(config, layout.second_key, settings);
  }

  i64 bytes = 0;
  for (const Job& job : jobs) bytes += bytes_of(job);
  DraftFolder draft(out, Replace::Tensors, {}, Permissions::all);
  draft.require_space(bytes);
  for (const auto& [name, text] : files) draft.write(name, text, Permissions::all);
  write_shards(draft, jobs, shard_bytes, Permissions::all, progress);
  draft.write(kConfigFile, config, Permissions::all);
  draft.publish();
  return &layout == &kCompressedOutput
             ? transformers_fault(config_, modules_.plain, modules_.quantized)
             : "";
}

}  // namespace turnout::checkpoint
