#include "checkpoint/inspection.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "checkpoint/checkpoint_data.hpp"
#include "checkpoint/contents.hpp"
#include "checkpoint/language_model.hpp"
#include "checkpoint/mlx_changes.hpp"
#include "checkpoint/stored_layer.hpp"

namespace turnout::checkpoint {
namespace {

std::string pattern_of(std::string_view name) {
  std::string pattern;
  for (const std::string_view word : words_of(name))
    pattern.append(is_number(word) ? "*" : word).append(".");
  pattern.pop_back();
  return pattern;
}

class Groups {
 public:
  void add(std::string_view name, const std::string& note, i64 stored_bytes, i64 loaded_bytes) {
    const std::string pattern = pattern_of(name);
    InspectedGroup& group =
        groups_.try_emplace({pattern, note}, InspectedGroup{pattern, note}).first->second;
    ++group.count;
    group.stored_bytes += stored_bytes;
    group.loaded_bytes += loaded_bytes;
  }

  [[nodiscard]] std::vector<InspectedGroup> list() const {
    std::vector<InspectedGroup> all;
    all.reserve(groups_.size());
    for (const auto& entry : groups_) all.push_back(entry.second);
    return all;
  }

 private:
  std::map<std::pair<std::string, std::string>, InspectedGroup> groups_;
};

class Inspector {
 public:
  Inspector(const detail::CheckpointData& data, bool as_layers)
      : store_(data.store),
        finder_(data.finder()),
        config_(data.config),
        model_(data.config, store_),
        tied_(data.config.boolean_or("tie_word_embeddings", false) ||
              text_config(data.config).boolean_or("tie_word_embeddings", false)),
        tensors_(store_.tensors_under("", [this](auto name) { return !is_needed(name); })) {
    finder_.headers_only = true;
    result_.quant_method = finder_.importer->producer().quant_method;
    if (as_layers && is_known_family(data.config))
      result_.architecture = read_architecture(data.config);
  }

  Inspection run() && {
    for (const std::string& name : store_.names_under("")) {
      if (is_needed(name)) attempt("the index", [&] { (void)store_.at(name); });
    }
    for (const StoredTensor* tensor : tensors_) {
      if (model_.name_of(tensor->name))
        attempt("MLX", [&] { refuse_if_changed_by_mlx(config_, *tensor); });
    }
    if (result_.architecture) {
      for (const int layer : result_.architecture->moe_layers)
        attempt("an MoE layer", [&] { take_layer(layer); });
    }
    for (const StoredTensor* tensor : tensors_) {
      if (is_draft(config_, tensor->name)) leave(*tensor, "not one of the model's layers");
    }
    for (const StoredTensor* tensor : tensors_) {
      const std::optional<std::string> module = module_of_weight(tensor->name);
      if (!module || tensor->shape.size() != 2 || tensor->element_count() == 0 ||
          taken_.contains(tensor))
        continue;
      attempt_on(*tensor, [&] { take_module(*module); });
    }
    for (const StoredTensor* tensor : tensors_) {
      if (tensor->shape.size() == 3 && !taken_.contains(tensor)) take_quantized_stack(*tensor);
    }
    for (const StoredTensor* tensor : tensors_) {
      if (taken_.contains(tensor)) continue;
      // A bias of zeros may be one that the model has.
      if (!tensor->name.ends_with(".bias") && is_harmless(*tensor)) leave_or_refuse(*tensor);
      if (is_companion(tensor->name) && !taken_.contains(tensor)) {
        leave(*tensor, "belongs to no weight that loads");
        // After another problem, its weight is most likely the one that failed.
        if (result_.problems.empty()) attempt_on(*tensor, [&] { refuse_unless_harmless(*tensor); });
      }
      if (!taken_.contains(tensor)) result_.tensors.push_back(tensor->name);
      take(*tensor);
    }
    result_.parts = parts_.list();
    result_.unused = unused_.list();
    return std::move(result_);
  }

 private:
  /// An index may list what was left out of the shards, such as a tied head.
  [[nodiscard]] bool is_needed(std::string_view stored) const {
    const std::optional<std::string> name = model_.name_of(stored);
    return name && !is_for_activations(*name) && !name->ends_with("rotary_emb.inv_freq") &&
           !(tied_ && name == "lm_head.weight");
  }

  /// An error in a tensor outside the language model is no problem: the tensor is left unused.
  template <class Work>
  void attempt_on(const StoredTensor& tensor, const Work& work) {
    if (model_.name_of(tensor.name)) return attempt(tensor.name, work);
    try {
      work();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::Checkpoint) throw;
      leave(tensor, "not a part of the language model");
    }
  }

  template <class Work>
  void attempt(std::string_view name, const Work& work) {
    try {
      work();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::Checkpoint) throw;
      if (reported_.insert(pattern_of(name)).second) result_.problems.emplace_back(error.what());
    }
  }

  void take(const StoredTensor& tensor) {
    if (!taken_.insert(&tensor).second) return;
    parts_.add(tensor.name,
               tensor.dtype ? std::string(to_string(*tensor.dtype)) : tensor.dtype_name,
               tensor.bytes, tensor.bytes);
  }

  void take(const StoredWeight& weight) {
    i64 bytes = 0;
    for (const NamedTensor* tensor : weight.tensors()) {
      if (tensor != nullptr && taken_.insert(tensor).second)
        bytes += tensor->element_count() * static_cast<i64>(size_of(*tensor->dtype));
    }
    parts_.add(weight.module, weight.describe(), bytes, loaded_bytes(weight));
  }

  void leave(const StoredTensor& tensor, const std::string& reason) {
    if (taken_.insert(&tensor).second) unused_.add(tensor.name, reason, tensor.bytes, 0);
  }

  void leave_or_refuse(const StoredTensor& tensor) {
    const char* harmless =
        is_for_activations(tensor.name) ? "not needed with 16-bit activations" : "all zeros";
    leave(tensor, is_harmless(tensor) ? harmless : "would change the result");
    attempt_on(tensor, [&] { refuse_unless_harmless(tensor); });
  }

  void take_layer(int number) {
    const StoredLayer layer(finder_, *result_.architecture, number);
    result_.blocks[number] = {layer.prefix(),
                              layer.matrix(Role::Gate, 0).weight->is_quantized() ||
                                  layer.matrix(Role::Down, 0).weight->is_quantized(),
                              layer.loaded_bytes()};
    for (const StoredWeight* weight : layer.weights()) take(*weight);
    for (const StoredTensor* bias : layer.biases()) take(*bias);
    for (const StoredTensor* tensor : layer.unused(store_)) leave_or_refuse(*tensor);
  }

  void take_module(const std::string& module) {
    if (finder_.is_inside_weight(module)) return;
    const StoredWeight weight = finder_.find(module);
    take(weight);
    result_.modules.push_back(weight);
    // Some GPTQ exports give every module a bias of zeros. It stays with its module, and out of
    // `tensors`, since the model may have no place for it.
    const std::string bias = module + ".bias";
    if (weight.codes->name.ends_with(".qweight") && store_.contains(bias) &&
        is_harmless(store_.at(bias)))
      take(store_.at(bias));
    const bool in_framework = !result_.architecture && !weight.is_quantized();
    for (const StoredTensor* tensor : finder_.unused(weight)) {
      // A router's other tensors and an embedding's norm are the framework's to apply or refuse.
      if (in_framework &&
          (module.ends_with(".gate") || tensor->name.ends_with("embed_norm.weight")))
        continue;
      if (!taken_.contains(tensor)) leave_or_refuse(*tensor);
    }
  }

  /// Stacked experts of a family that has no row. If they fit neither order, their scales are
  /// refused later.
  void take_quantized_stack(const StoredTensor& tensor) {
    if (is_companion(tensor.name)) return;
    for (const bool transposed : {false, true}) {
      try {
        // Only a stack that goes by its tensor's name is read transposed.
        const std::optional<std::string> module = module_of_weight(tensor.name);
        const StoredWeight weight =
            finder_.find(module && !transposed ? *module : tensor.name, transposed);
        if (!weight.is_quantized()) return;
        take(weight);
        return result_.modules.push_back(weight);
      } catch (const Error& error) {
        if (error.code() != ErrorCode::Checkpoint) throw;
      }
    }
  }

  const TensorStore& store_;
  WeightFinder finder_;
  const Json& config_;
  LanguageModel model_;
  bool tied_;
  std::vector<const StoredTensor*> tensors_;
  std::unordered_set<const NamedTensor*> taken_;
  std::set<std::string> reported_;
  Groups parts_;
  Groups unused_;
  Inspection result_;
};

}  // namespace

Inspection inspect(const Checkpoint& checkpoint, bool as_layers) {
  return Inspector(detail::CheckpointData::of(checkpoint), as_layers).run();
}

}  // namespace turnout::checkpoint
