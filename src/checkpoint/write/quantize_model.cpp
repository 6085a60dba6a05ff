#include "checkpoint/write/quantize_model.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <set>

#include "checkpoint/checkpoint_data.hpp"
#include "checkpoint/stored_layer.hpp"
#include "checkpoint/write/compressed.hpp"
#include "format/tensor_rows.hpp"
#include "ops/weight_parts.hpp"

namespace turnout::checkpoint {
namespace {

constexpr i64 kCopyBytes = i64{8} << 20;

/// Engines fuse these into one matrix, which has one NVFP4 global scale. Each follows the first of
/// its set.
constexpr auto kFusedWith = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"k_proj", "q_proj"},
     {"v_proj", "q_proj"},
     {"up_proj", "gate_proj"},
     {"w3", "w1"},
     {"kv_a_proj_with_mqa", "q_a_proj"},
     {"in_proj_z", "in_proj_qkv"},
     {"in_proj_a", "in_proj_b"}});

/// How the names of a model's other files start or end.
constexpr std::array<std::string_view, 13> kCompanionStarts = {"tokenizer",
                                                               "tekken.json",
                                                               "vocab.",
                                                               "merges.",
                                                               "special_tokens_map.",
                                                               "added_tokens.",
                                                               "chat_template.",
                                                               "generation_config.",
                                                               "preprocessor_config.",
                                                               "processor_config.",
                                                               "video_preprocessor_config.",
                                                               "LICENSE",
                                                               "NOTICE"};
constexpr std::array<std::string_view, 3> kCompanionEnds = {".model", ".tiktoken", ".py"};

std::string_view last_word(std::string_view name) { return name.substr(name.rfind('.') + 1); }

std::string fused_name(const std::string& module) {
  const std::string_view last = last_word(module);
  const auto* found =
      std::ranges::find_if(kFusedWith, [&](const auto& pair) { return pair.first == last; });
  return found == kFusedWith.end()
             ? module
             : module.substr(0, module.size() - last.size()).append(found->second);
}

Job copy_job(const StoredTensor& tensor) {
  return {{{tensor.name, tensor.dtype_name, tensor.shape, tensor.bytes}},
          tensor.bytes,
          [&tensor](std::span<const TensorSink> sinks) {
            std::vector<u8> buffer(std::min(tensor.bytes, kCopyBytes));
            for (i64 done = 0; done < tensor.bytes; done += kCopyBytes) {
              const i64 bytes = std::min(kCopyBytes, tensor.bytes - done);
              tensor.read_bytes(done, bytes, buffer.data());
              sinks[0].write(done, bytes, buffer.data());
            }
          }};
}

/// `read()` gives values with any strides.
template <class Read>
Job values_job(PlannedTensor tensor, Read read) {
  const i64 bytes = tensor.bytes;
  return {{std::move(tensor)}, bytes, [read, bytes](std::span<const TensorSink> sinks) {
            const Array values = read();
            const Array contiguous(values.dtype(), values.shape());
            copy(values, contiguous);
            sinks[0].write(0, bytes, contiguous.data());
          }};
}

/// Decides what becomes of each tensor.
class Plan {
 public:
  Plan(const detail::CheckpointData& source, const WriteOptions& options)
      : options_(options), finder_(source.finder()), scheme_(layout_for({0, 0})) {
    if (finder_.quantization.producer != Producer::None) {
      fail(ErrorCode::InvalidArgument, source.folder.string(), ": is quantized already, with ",
           finder_.quantization.producer);
    }
    if (is_known_family(source.config)) {
      architecture_ = read_architecture(source.config);
      for (const int layer : architecture_.moe_layers)
        split_experts(layers_.emplace_back(finder_, architecture_, layer));
    }
    for (const StoredTensor* tensor : source.store.tensors_under("")) {
      if (!replaced_.contains(tensor)) add(*tensor);
    }
    if (report_.matrices == 0) {
      fail(ErrorCode::InvalidArgument, source.folder.string(),
           ": has nothing to quantize: no matrix under '", kLayerPrefixes[0],
           "' has a K that is a multiple of ", std::max(1, scheme_.group_size));
    }
    // A tied head has no tensor, but is still a linear layer.
    if (std::ranges::count(report_.ignored, "lm_head") == 0)
      report_.ignored.emplace_back("lm_head");
  }
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  [[nodiscard]] std::span<const Job> jobs() const { return jobs_; }
  [[nodiscard]] std::string config() const { return compressed_config(scheme_, report_.ignored); }

  /// Once the jobs are done.
  WriteReport report() {
    for (const auto& [layer, norms] : norms_)
      report_.layer_errors[layer] = norms.values == 0 ? 0 : std::sqrt(norms.error / norms.values);
    return report_;
  }

 private:
  /// The matrices that share a global scale.
  struct Fused {
    std::vector<StoredMatrix> matrices;
    std::optional<float> largest;
  };

  [[nodiscard]] format::Layout layout_for(const Dims& shape) const {
    return detail::quantized_layout("quantize", options_.format, options_.quantize, shape);
  }

  [[nodiscard]] bool fits(i64 columns) const {
    return scheme_.group_size == 0 || columns % scheme_.group_size == 0;
  }

  void add(const StoredTensor& tensor) {
    const bool matrix =
        tensor.name.ends_with(".weight") && tensor.shape.size() == 2 && tensor.element_count() > 0;
    const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
    if (is_companion(tensor.name)) refuse_unless_harmless(tensor);
    if (matrix && decoder_layer_of(module) && is_projection(module)) {
      const StoredWeight& weight = weights_.emplace_back(finder_.find(module));
      for (const StoredTensor* unused : finder_.unused(weight)) refuse_unless_harmless(*unused);
      if (fits(tensor.shape[1])) return quantize(module, StoredMatrix(weight));
    }
    if (tensor.name.ends_with(".weight")) {
      report_.ignored.push_back(module);
    } else if (tensor.shape.size() > 2) {
      report_.ignored.push_back(tensor.name);
    }
    jobs_.push_back(copy_job(tensor));
  }

  /// compressed-tensors describes linear modules, so stacked or fused experts each get three.
  void split_experts(const StoredLayer& layer) {
    for (const StoredTensor* unused : layer.unused(finder_.store)) refuse_unless_harmless(*unused);
    if (layer.is_split()) return;
    constexpr std::array kNames = {".gate_proj", ".up_proj", ".down_proj"};
    for (i64 index = 0; index < 3 * architecture_.experts; ++index) {
      const i64 expert = index / 3;
      const auto role = static_cast<Role>(index % 3);
      const std::string module =
          layer.prefix() + "experts." + std::to_string(expert) + kNames.at(index % 3);
      const StoredMatrix matrix = layer.matrix(role, expert);
      const StoredTensor& stored = *matrix.weight->codes;
      const Dims shape = {matrix.rows.count, matrix.weight->shape[-1]};
      replaced_.insert(&stored);
      if (fits(shape[1])) {
        quantize(module, matrix);
      } else {
        report_.ignored.push_back(module);
        jobs_.push_back(values_job({module + ".weight", stored.dtype_name, shape, bytes_of(matrix)},
                                   [matrix] { return matrix.read().codes; }));
      }
      if (!architecture_.storage.biases) continue;
      jobs_.push_back(values_job({module + ".bias", "F32", {shape[0]}, 4 * shape[0]},
                                 [&layer, role, expert] { return layer.bias(role, expert); }));
    }
    for (const StoredTensor* bias : layer.biases()) {
      if (bias->name.starts_with(layer.prefix() + "experts.")) replaced_.insert(bias);
    }
  }

  static i64 bytes_of(const StoredMatrix& matrix) {
    return matrix.rows.count * matrix.weight->shape[-1] *
           static_cast<i64>(size_of(*matrix.weight->codes->dtype));
  }

  void quantize(const std::string& module, const StoredMatrix& matrix) {
    const format::Layout layout = layout_for({matrix.rows.count, matrix.weight->shape[-1]});
    Fused& fused = fused_[options_.format == Format::Nvfp4 ? fused_name(module) : module];
    fused.matrices.push_back(matrix);
    SquaredNorms& norms = norms_[*decoder_layer_of(module)];
    ++report_.matrices;
    jobs_.push_back({compressed_tensors(module, layout), bytes_of(matrix),
                     [matrix, layout, &fused, &norms](std::span<const TensorSink> sinks) {
                       if (!fused.largest)
                         fused.largest = checked_largest(fused.matrices, layout.encoding);
                       const SquaredNorms own =
                           write_compressed(matrix.read().codes, *fused.largest, layout, sinks);
                       norms = {norms.error + own.error, norms.values + own.values};
                     }});
  }

  static float checked_largest(std::span<const StoredMatrix> matrices,
                               const format::Encoding& encoding) {
    float largest = 0;
    for (const StoredMatrix& matrix : matrices) {
      const std::vector<float> maxima = blaming_the_file([&] {
        return detail::checked_maxima(matrix.name_of(*matrix.weight->codes), matrix.read().codes,
                                      encoding);
      });
      largest = std::max(largest, format::largest_magnitude(maxima));
    }
    return largest;
  }

  const WriteOptions& options_;
  WeightFinder finder_;
  format::Layout scheme_;
  Architecture architecture_;
  // Jobs point into these.
  std::deque<StoredLayer> layers_;
  std::deque<StoredWeight> weights_;
  std::map<std::string, Fused> fused_;
  std::map<int, SquaredNorms> norms_;

  std::set<const StoredTensor*> replaced_;
  std::vector<Job> jobs_;
  WriteReport report_;
};

std::vector<std::string> copy_companions(const Path& source, const DraftFolder& draft) {
  std::vector<std::string> names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(source, ignored)) {
    const std::string name = entry.path().filename();
    const bool wanted =
        std::ranges::any_of(kCompanionStarts,
                            [&](auto start) { return name.starts_with(start); }) ||
        std::ranges::any_of(kCompanionEnds, [&](auto end) { return name.ends_with(end); });
    if (!wanted || entry.is_directory(ignored)) continue;
    const File file(entry.path());
    draft.write(name, file.read_text(0, file.size()));
    names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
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
  if (options.format != Format::Nvfp4 && options.format != Format::W8 &&
      options.format != Format::W4) {
    fail(ErrorCode::InvalidArgument, "quantize: cannot write ", options.format,
         "; the formats are nvfp4, w8 and w4");
  }
  const detail::CheckpointData& data = detail::CheckpointData::of(source);
  Plan plan(data, options);
  std::vector<Path> sources = {data.folder / "config.json"};
  for (const std::string& file : data.store.files_under("")) sources.push_back(data.folder / file);
  DraftFolder draft(out, options.force, sources);
  const std::vector<std::string> copied = copy_companions(data.folder, draft);
  write_shards(draft, plan.jobs(), options.shard_bytes, progress);
  // Last, so that nothing takes an unfinished draft for a checkpoint.
  draft.write("config.json", with_quantization(data.config_text, plan.config()));
  draft.publish();
  WriteReport report = plan.report();
  report.copied_files = copied;
  return report;
}

}  // namespace turnout::checkpoint
