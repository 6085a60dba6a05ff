#include "checkpoint/write/quantize_model.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <deque>
#include <functional>
#include <optional>
#include <set>

#include "checkpoint/checkpoint_data.hpp"
#include "checkpoint/contents.hpp"
#include "checkpoint/mlx_changes.hpp"
#include "checkpoint/model_folder.hpp"
#include "checkpoint/quantizing.hpp"
#include "checkpoint/stored_layer.hpp"
#include "checkpoint/write/compressed.hpp"
#include "checkpoint/write/other_loaders.hpp"
#include "checkpoint/write/output_layout.hpp"
#include "quant/formats.hpp"
#include "weight/parts.hpp"
#include "weight/tensor_rows.hpp"

namespace turnout::checkpoint {
namespace {

/// `read(first, count, destination)` gives the bytes.
template <class Read>
void copy_in_pieces(i64 bytes, const Read& read, const TensorSink& sink) {
  constexpr i64 kPiece = i64{8} << 20;
  std::vector<u8> buffer(std::min(bytes, kPiece));
  for (i64 done = 0; done < bytes; done += kPiece) {
    const i64 count = std::min(kPiece, bytes - done);
    read(done, count, buffer.data());
    sink.write(done, count, buffer.data());
  }
}

Job copy_job(const StoredTensor& tensor) {
  return {{{tensor.name, tensor.dtype_name, tensor.shape, tensor.bytes}},
          tensor.bytes,
          [&tensor](std::span<const TensorSink> sinks) {
            copy_in_pieces(tensor.bytes, std::bind_front(&StoredTensor::read_bytes, &tensor),
                           sinks[0]);
          }};
}

/// `read()` gives values with any strides.
template <class Read>
Job values_job(PlannedTensor tensor, Read read) {
  const i64 bytes = tensor.bytes;
  return {{std::move(tensor)}, bytes, [read, bytes](std::span<const TensorSink> sinks) {
            sinks[0].write(0, bytes, contiguous_on(Device::cpu(), read()).data());
          }};
}

bool is_fp8(const StoredWeight& weight) {
  return quant::info_of(weight.format).element == quant::Element::E4M3;
}

/// Up to any word `experts` in its name, which is what a format is chosen by.
std::string part_of(const std::string& module) {
  constexpr std::string_view kExperts = ".experts";
  return is_expert(module) ? module.substr(0, module.rfind(".experts.") + kExperts.size()) : module;
}

/// Turns each tensor into the jobs that write it.
class Plan {
 public:
  Plan(const Checkpoint& checkpoint, const WriteOptions& options)
      : source_(detail::CheckpointData::of(checkpoint)),
        options_(options),
        any_format_(checkpoint, {.quantize = Format::Fp8}),
        finder_(source_.finder()),
        method_(finder_.importer->producer().quant_method) {
    if (is_known_family(source_.config)) architecture_ = read_architecture(source_.config);
    for (const int layer : architecture_.moe_layers)
      add_experts(layers_.emplace_back(finder_, architecture_, layer));
    const std::vector<const StoredTensor*> tensors = source_.store.tensors_under("");
    for (const StoredTensor* tensor : tensors) {
      if (decoder_layer_of(tensor->name)) refuse_if_changed_by_mlx(source_.config, *tensor);
      if (method_ != "none" && !replaced_.contains(tensor)) claim_companions(*tensor);
    }
    for (const StoredTensor* tensor : tensors) {
      if (!replaced_.contains(tensor)) add(*tensor);
    }
    if (norms_.empty() && method_ != "none") refuse_quantized();
    options.planned();
    if (norms_.empty()) {
      fail(ErrorCode::InvalidArgument, source_.folder.string(),
           ": has nothing to quantize: its layers have no plain linear module whose K is a "
           "multiple of its format's group");
    }
    modules_.add_tied_head();
    report_.ignored = modules_.ignored;
    report_.matrices = std::ssize(modules_.quantized);
    for (const QuantizedModule& module : modules_.quantized)
      ++report_.formats[std::string(quant::info_of(module.layout.encoding).name)];
    for (const Job& job : jobs_) report_.bytes += checkpoint::bytes_of(job);
    report_.transformers_fault =
        transformers_fault(source_.config, modules_.plain, modules_.quantized);
  }
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  [[nodiscard]] std::span<const Job> jobs() const { return jobs_; }
  [[nodiscard]] i64 bytes() const { return report_.bytes; }

  [[nodiscard]] std::string config() const {
    return with_member(without_quantization(source_.config_text), "quantization_config",
                       compressed_settings(modules_, report_.transformers_fault));
  }

  /// Once the jobs are done.
  WriteReport report() {
    for (const auto& [layer, norms] : norms_) {
      if (layer == kNoLayer) continue;
      report_.layer_errors[layer] = norms.values == 0 ? 0 : std::sqrt(norms.error / norms.values);
    }
    return report_;
  }

 private:
  static constexpr int kNoLayer = -1;

  /// Matrices that share any global scale, which is found once.
  struct Fused {
    std::vector<StoredMatrix> matrices;
    std::optional<float> global_scale = {};
  };

  [[noreturn]] void refuse_quantized() const {
    fail(ErrorCode::InvalidArgument, source_.folder.string(), ": is quantized already, with ",
         method_, "; only FP8 is quantized again, and only to 4 bits");
  }

  /// A quantized weight's scales are written with its codes, or not at all.
  void claim_companions(const StoredTensor& tensor) {
    const std::optional<std::string> module = module_of_weight(tensor.name);
    if (is_for_activations(tensor.name)) replaced_.insert(&tensor);
    if (!module || tensor.shape.size() != 2) return;
    const StoredWeight weight = finder_.find(*module);
    if (weight.is_quantized() && !is_fp8(weight)) refuse_quantized();
    for (const NamedTensor* own : weight.tensors()) {
      if (own != weight.codes) replaced_.insert(own);
    }
  }

  /// The format that the options give `part`, unless the matrix cannot take it.
  std::optional<PartFormat> format_for(const std::string& part, const std::string& module,
                                       const StoredWeight& weight) {
    const bool outside = !is_in_a_layer(module) && !is_in_a_tower(module);
    if (!outside && !any_format_.takes(module, 0)) return std::nullopt;
    const std::optional<PartFormat> chosen = options_.format_of(part, outside);
    if (!chosen) return std::nullopt;
    check_writable("quantize", chosen->format);
    const quant::Layout layout = layout_for(*chosen, {0, 0});
    // Another 8-bit format would add error, and save nothing.
    if (weight.is_quantized() && layout.encoding.code_bits() != 4) return std::nullopt;
    // FP8's last group may be short. A matrix that is asked for by name is refused if it must be.
    const bool whole =
        chosen->format == Format::Fp8 || weight.shape[-1] % std::max(layout.group_size, 1) == 0;
    return whole || outside ? chosen : std::nullopt;
  }

  static quant::Layout layout_for(const PartFormat& chosen, const Dims& shape) {
    return detail::quantized_layout("quantize", chosen.format, chosen.quantize, shape);
  }

  void add(const StoredTensor& tensor) {
    if (is_companion(tensor.name)) refuse_unless_harmless(tensor);
    if (tensor.name.ends_with(".weight") && tensor.shape.size() == 2 &&
        tensor.element_count() > 0 && add_matrix(tensor))
      return;
    modules_.add_plain(tensor.name, tensor.shape);
    jobs_.push_back(copy_job(tensor));
  }

  /// Returns false if it is to be copied.
  bool add_matrix(const StoredTensor& tensor) {
    const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
    const bool is_table = !is_in_a_layer(module) && tensor.dtype && detail::is_float(*tensor.dtype);
    if (method_ == "none" && !is_table && !any_format_.takes(module, 0)) return false;
    StoredWeight& weight = weights_.emplace_back(finder_.find(module));
    const auto shared = shared_parts_.find(module);
    const std::optional<PartFormat> chosen = format_for(
        shared != shared_parts_.end() ? shared->second : part_of(module), module, weight);
    if (!chosen && !weight.is_quantized()) return false;
    for (const StoredTensor* unused : finder_.unused(weight)) refuse_unless_harmless(*unused);
    if (!chosen) {
      keep(module, StoredMatrix(weight));
      return true;
    }
    weight.fused_with = fused_with(finder_, weight);
    std::string first = module;
    for (const StoredWeight& other : weight.fused_with) first = std::min(first, other.module);
    quantize(module, StoredMatrix(weight), *chosen, fused(first, {StoredMatrix(weight)}));
    return true;
  }

  /// compressed-tensors describes linear modules, so each expert gets three, however it was stored.
  void add_experts(const StoredLayer& layer) {
    for (const StoredTensor* unused : layer.unused(source_.store)) refuse_unless_harmless(*unused);
    const std::string part = layer.prefix() + "experts";
    const std::array names = expert_names(source_.config);
    for (i64 expert = 0; expert < architecture_.experts; ++expert) {
      for (const Role role : {Role::Gate, Role::Up, Role::Down}) {
        if (role == Role::Gate && !architecture_.has_gate()) continue;
        add_expert(concat(part, '.', expert, '.', names.at(static_cast<std::size_t>(role))), layer,
                   role, expert);
      }
    }
    for (const StoredTensor* bias : layer.biases()) {
      if (bias->name.starts_with(part + ".")) replaced_.insert(bias);
    }
    // A shared expert follows the routed ones.
    for (const StoredWeight* weight : layer.weights()) {
      if (!is_expert(weight->module)) shared_parts_[weight->module] = part;
    }
  }

  void add_expert(const std::string& module, const StoredLayer& layer, Role role, i64 expert) {
    const StoredMatrix matrix = layer.matrix(role, expert);
    const StoredWeight& weight = *matrix.weight;
    if (weight.is_quantized() && !is_fp8(weight)) refuse_quantized();
    for (const NamedTensor* own : weight.tensors()) replaced_.insert(own);
    const Dims shape = {matrix.rows.count, weight.shape[-1]};
    const std::optional<PartFormat> chosen = format_for(part_of(module), module, weight);
    if (!chosen && weight.is_quantized()) {
      keep(module, matrix);
    } else if (!chosen) {
      modules_.add_plain(module + ".weight", shape);
      jobs_.push_back(
          values_job({module + ".weight", weight.codes->dtype_name, shape, bytes_of(matrix)},
                     [matrix] { return matrix.read().codes; }));
    } else if (role == Role::Down || !architecture_.has_gate()) {
      quantize(module, matrix, *chosen, fused(module, {matrix}));
    } else {
      const std::string pair = module.substr(0, module.rfind('.'));
      quantize(module, matrix, *chosen,
               fused(pair, {layer.matrix(Role::Gate, expert), layer.matrix(Role::Up, expert)}));
    }
    if (!architecture_.storage.biases) return;
    jobs_.push_back(values_job({module + ".bias", "F32", {shape[0]}, 4 * shape[0]},
                               [&layer, role, expert] { return layer.bias(role, expert); }));
  }

  static i64 bytes_of(const StoredMatrix& matrix) {
    return matrix.rows.count * matrix.weight->shape[-1] *
           static_cast<i64>(size_of(*matrix.weight->codes->dtype));
  }

  Fused& fused(const std::string& key, std::vector<StoredMatrix> matrices) {
    return fused_.try_emplace(key, Fused{std::move(matrices)}).first->second;
  }

  void keep(const std::string& module, const StoredMatrix& matrix) {
    const PackedMatrix packed(module,
                              {[matrix] { return packed_rows(matrix); }, 0, matrix.rows.count},
                              finder_.model_dtype);
    require_fit(kCompressedOutput, packed);
    modules_.quantized.push_back({module, packed.layout});
    jobs_.push_back(kCompressedOutput.job(packed));
  }

  void quantize(const std::string& module, const StoredMatrix& matrix, const PartFormat& chosen,
                Fused& set) {
    const quant::Layout layout = layout_for(chosen, {matrix.rows.count, matrix.weight->shape[-1]});
    const Format format = chosen.format;
    const quant::ScaleType type = scale_type_of(*matrix.weight, format);
    SquaredNorms& norms = norms_[layer_number(module)];
    modules_.quantized.push_back({module, layout});
    const auto fill = [matrix, layout, format, type, how = chosen.quantize, &set,
                       &norms](std::span<const TensorSink> sinks) {
      const bool has_global_scale = quant::info_of(format).has_global_scale();
      if (has_global_scale && !set.global_scale)
        set.global_scale = scaling_of(set.matrices, format).global_scale;
      const SquaredNorms own =
          write_compressed(matrix.name_of(*matrix.weight->codes), dense_values(matrix), layout,
                           {type, set.global_scale.value_or(1), how.rounding,
                            input_sizes_of(*matrix.weight, format, how)},
                           sinks);
      norms = {norms.error + own.error, norms.values + own.values};
    };
    jobs_.push_back({compressed_tensors(module, layout, type), bytes_of(matrix), fill});
  }

  static int layer_number(std::string_view module) {
    int number = kNoLayer;
    const std::vector<std::string_view> words = words_of(module);
    if (const auto word = std::ranges::find_if(words, is_number); word != words.end())
      std::from_chars(word->begin(), word->end(), number);
    return number;
  }

  const detail::CheckpointData& source_;
  const WriteOptions& options_;
  QuantizePolicy any_format_;  ///< What a format can apply to, whatever its group.
  WeightFinder finder_;
  std::string_view method_;
  Architecture architecture_;
  // Jobs point into these.
  std::deque<StoredLayer> layers_;
  std::deque<StoredWeight> weights_;
  std::map<std::string, Fused> fused_;
  std::map<int, SquaredNorms> norms_;

  std::set<const NamedTensor*> replaced_;
  std::map<std::string, std::string> shared_parts_;  ///< Modules that go by another's name.
  WrittenModules modules_;
  std::vector<Job> jobs_;
  WriteReport report_;
};

void copy_companion(const Path& folder, const Companions::Entry& entry, DraftFolder& draft) {
  const File source(folder / entry.name);
  const OutputFile file = draft.create(entry.name, entry.permissions);
  copy_in_pieces(source.size(), std::bind_front(&File::read, &source), {&file, 0});
  file.finish();
}

}  // namespace

WriteReport quantize_model(const Checkpoint& source, const Path& out, const WriteOptions& options,
                           const Progress& progress) {
  const detail::CheckpointData& data = detail::CheckpointData::of(source);
  const Path config = data.folder / kConfigFile;
  // Its text goes into the output, so it must be a model's.
  if (leaves_folder(data.folder, config) && !data.config.find("model_type"))
    reject(config, "is a link that leaves the folder, to a file that has no model_type");
  Plan plan(source, options);
  const Companions companions = find_companions(data.folder, out);

  const Permissions folder_permissions = copy_permissions(data.folder);
  Permissions shard_permissions = Permissions::all;
  std::vector<Path> sources = {config};
  for (const std::string& file : data.store.files_under("")) {
    sources.push_back(data.folder / file);
    if (is_present(sources.back()))
      shard_permissions &= copy_permissions(sources.back(), folder_permissions);
  }
  DraftFolder draft(out, options.force ? Replace::Checkpoint : Replace::Nothing, sources,
                    folder_permissions);
  draft.require_space(plan.bytes());
  for (const Companions::Entry& entry : companions.files) copy_companion(data.folder, entry, draft);
  write_shards(draft, plan.jobs(), options.shard_bytes, shard_permissions, progress);
  // Last, so that nothing takes an unfinished draft for a checkpoint.
  draft.write(kConfigFile, plan.config(), copy_permissions(config, folder_permissions));
  draft.publish();
  WriteReport report = plan.report();
  for (const Companions::Entry& entry : companions.files) report.copied_files.push_back(entry.name);
  report.skipped_links = companions.outside;
  return report;
}

}  // namespace turnout::checkpoint
