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
#include "checkpoint/model_folder.hpp"
#include "checkpoint/quantizing.hpp"
#include "checkpoint/stored_layer.hpp"
#include "checkpoint/write/compressed.hpp"
#include "checkpoint/write/other_loaders.hpp"
#include "weight/parts.hpp"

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

/// Turns each tensor into the jobs that write it.
class Plan {
 public:
  Plan(const Checkpoint& checkpoint, const WriteOptions& options)
      : source_(detail::CheckpointData::of(checkpoint)),
        options_(options),
        policy_(checkpoint,
                {.quantize = options.format, .group_size = options.quantize.group_size}),
        finder_(source_.finder()),
        scheme_(layout_for({0, 0})) {
    if (const std::string_view method = finder_.importer->producer().quant_method; method != "none")
      fail(ErrorCode::InvalidArgument, source_.folder.string(), ": is quantized already, with ",
           method);
    if (is_known_family(source_.config)) architecture_ = read_architecture(source_.config);
    for (const int layer : architecture_.moe_layers)
      add_experts(layers_.emplace_back(finder_, architecture_, layer));
    for (const StoredTensor* tensor : source_.store.tensors_under("")) {
      if (!replaced_.contains(tensor)) add(*tensor);
    }
    if (quantized_.empty()) {
      fail(ErrorCode::InvalidArgument, source_.folder.string(),
           ": has nothing to quantize: its layers have no plain linear module whose K is a "
           "multiple of ",
           std::max(1, scheme_.group_size));
    }
    // A tied head has no tensor, but is still a linear layer.
    if (std::ranges::count(report_.ignored, "lm_head") == 0)
      report_.ignored.emplace_back("lm_head");
    report_.matrices = std::ssize(quantized_);
    for (const Job& job : jobs_) report_.bytes += checkpoint::bytes_of(job);
    report_.transformers_fault = transformers_fault(
        source_.config, options.format, options.quantize.zero_points, plain_, quantized_);
  }
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  [[nodiscard]] std::span<const Job> jobs() const { return jobs_; }
  [[nodiscard]] i64 bytes() const { return report_.bytes; }

  [[nodiscard]] std::string config() const {
    std::vector<std::string> ignore = ignore_patterns(plain_, quantized_);
    ignore.insert(ignore.end(), report_.ignored.begin(), report_.ignored.end());
    const std::string& fault = report_.transformers_fault;
    return compressed_config(scheme_, ignore, fault.empty() ? "" : refusal_for_transformers(fault));
  }

  /// Once the jobs are done.
  WriteReport report() {
    for (const auto& [layer, norms] : norms_)
      report_.layer_errors[layer] = norms.values == 0 ? 0 : std::sqrt(norms.error / norms.values);
    return report_;
  }

 private:
  /// Matrices that share any global scale, which is found once.
  struct Fused {
    std::vector<StoredMatrix> matrices;
    std::optional<float> global_scale = {};
  };

  [[nodiscard]] quant::Layout layout_for(const Dims& shape) const {
    return detail::quantized_layout("quantize", options_.format, options_.quantize, shape);
  }

  void add(const StoredTensor& tensor) {
    const bool is_weight = tensor.name.ends_with(".weight");
    const std::string module =
        is_weight ? tensor.name.substr(0, tensor.name.rfind('.')) : tensor.name;
    if (is_companion(tensor.name)) refuse_unless_harmless(tensor);
    if (is_weight && tensor.shape.size() == 2 && tensor.element_count() > 0 &&
        policy_.takes(module, tensor.shape[1])) {
      StoredWeight& weight = weights_.emplace_back(finder_.find(module));
      for (const StoredTensor* unused : finder_.unused(weight)) refuse_unless_harmless(*unused);
      weight.fused_with = fused_with(finder_, weight);
      std::string first = module;
      for (const StoredWeight& other : weight.fused_with) first = std::min(first, other.module);
      return quantize(module, StoredMatrix(weight), fused(first, {StoredMatrix(weight)}));
    }
    if (is_weight || tensor.shape.size() > 2) report_.ignored.push_back(module);
    if (tensor.shape.size() > (is_weight ? 1 : 2)) plain_.push_back(module);
    jobs_.push_back(copy_job(tensor));
  }

  /// compressed-tensors describes linear modules, so each expert gets three, however it was stored.
  void add_experts(const StoredLayer& layer) {
    for (const StoredTensor* unused : layer.unused(source_.store)) refuse_unless_harmless(*unused);
    const std::array names = expert_names(source_.config);
    for (i64 expert = 0; expert < architecture_.experts; ++expert) {
      for (const Role role : {Role::Gate, Role::Up, Role::Down}) {
        if (role == Role::Gate && !architecture_.has_gate()) continue;
        add_expert(concat(layer.prefix(), "experts.", expert, ".",
                          names.at(static_cast<std::size_t>(role))),
                   layer, role, expert);
      }
    }
    for (const StoredTensor* bias : layer.biases()) {
      if (bias->name.starts_with(layer.prefix() + "experts.")) replaced_.insert(bias);
    }
  }

  void add_expert(const std::string& module, const StoredLayer& layer, Role role, i64 expert) {
    const StoredMatrix matrix = layer.matrix(role, expert);
    const NamedTensor& stored = *matrix.weight->codes;
    const Dims shape = {matrix.rows.count, matrix.weight->shape[-1]};
    replaced_.insert(&stored);
    if (!policy_.takes(module, shape[1])) {
      report_.ignored.push_back(module);
      plain_.push_back(module);
      jobs_.push_back(values_job({module + ".weight", stored.dtype_name, shape, bytes_of(matrix)},
                                 [matrix] { return matrix.read().codes; }));
    } else if (role == Role::Down || !architecture_.has_gate()) {
      quantize(module, matrix, fused(module, {matrix}));
    } else {
      const std::string pair = module.substr(0, module.rfind('.'));
      quantize(module, matrix,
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

  void quantize(const std::string& module, const StoredMatrix& matrix, Fused& set) {
    const quant::Layout layout = layout_for({matrix.rows.count, matrix.weight->shape[-1]});
    const Format format = options_.format;
    const quant::ScaleType type = scale_type_of(*matrix.weight, format);
    SquaredNorms& norms = norms_[layer_number(module)];
    quantized_.push_back(module);
    const auto fill = [matrix, layout, format, type, rounding = options_.quantize.rounding, &set,
                       &norms](std::span<const TensorSink> sinks) {
      if (!set.global_scale) set.global_scale = scaling_of(set.matrices, format).global_scale;
      const SquaredNorms own =
          write_compressed(matrix.name_of(*matrix.weight->codes), matrix.read().codes, layout,
                           {type, *set.global_scale, rounding}, sinks);
      norms = {norms.error + own.error, norms.values + own.values};
    };
    jobs_.push_back({compressed_tensors(module, layout, type), bytes_of(matrix), fill});
  }

  static int layer_number(std::string_view module) {
    int number = 0;
    const std::vector<std::string_view> words = words_of(module);
    if (const auto word = std::ranges::find_if(words, is_number); word != words.end())
      std::from_chars(word->begin(), word->end(), number);
    return number;
  }

  const detail::CheckpointData& source_;
  const WriteOptions& options_;
  QuantizePolicy policy_;
  WeightFinder finder_;
  quant::Layout scheme_;
  Architecture architecture_;
  // Jobs point into these.
  std::deque<StoredLayer> layers_;
  std::deque<StoredWeight> weights_;
  std::map<std::string, Fused> fused_;
  std::map<int, SquaredNorms> norms_;

  std::set<const NamedTensor*> replaced_;
  // The matrices, by their names in the output.
  std::vector<std::string> quantized_;
  std::vector<std::string> plain_;
  std::vector<Job> jobs_;
  WriteReport report_;
};

void copy_companion(const Path& folder, const Companions::Entry& entry, DraftFolder& draft) {
  const File source(folder / entry.name);
  const OutputFile file = draft.create(entry.name, entry.permissions);
  copy_in_pieces(source.size(), std::bind_front(&File::read, &source), {&file, 0});
  file.finish();
}

/// The rest of the text stays as it was. Of two equal keys, readers take the later.
std::string with_quantization(const std::string& config, const std::string& quantization) {
  const std::size_t end = config.find_last_not_of(" \t\r\n", config.rfind('}') - 1) + 1;
  return config.substr(0, end) + (config[end - 1] == '{' ? "" : ",") +
         "\n  \"quantization_config\": " + quantization + "\n}\n";
}

}  // namespace

WriteReport quantize_model(const Checkpoint& source, const Path& out, const WriteOptions& options,
                           const Progress& progress) {
  check_writable(options.format);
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
  DraftFolder draft(out, options.force, sources, folder_permissions);
  draft.require_space(plan.bytes());
  for (const Companions::Entry& entry : companions.files) copy_companion(data.folder, entry, draft);
  write_shards(draft, plan.jobs(), options.shard_bytes, shard_permissions, progress);
  // Last, so that nothing takes an unfinished draft for a checkpoint.
  draft.write(kConfigFile, with_quantization(data.config_text, plan.config()),
              copy_permissions(config, folder_permissions));
  draft.publish();
  WriteReport report = plan.report();
  for (const Companions::Entry& entry : companions.files) report.copied_files.push_back(entry.name);
  report.skipped_links = companions.outside;
  return report;
}

}  // namespace turnout::checkpoint
