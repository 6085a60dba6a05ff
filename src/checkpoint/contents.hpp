// Sorts a whole model's tensors into those that Turnout runs, and those that a framework does.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.hpp"
#include "turnout/checkpoint.hpp"

namespace turnout::checkpoint {

struct Contents {
  std::vector<int> blocks;               ///< The MoE layers.
  std::vector<int> quantizable_blocks;   ///< Those that the options apply to.
  std::vector<std::string> quantized;    ///< The other modules that are stored quantized.
  std::vector<std::string> quantizable;  ///< The unquantized ones that the options apply to.
  std::vector<std::string> plain;        ///< Every other tensor in use, and the weights of those.
  // What each of `blocks` and of `quantized` takes in memory, as it is stored.
  std::map<int, i64> block_bytes;
  std::map<std::string, i64> quantized_bytes;
};

/// Reads only the headers, and throws the first error that `inspect` finds.
[[nodiscard]] Contents contents_of(const Checkpoint& checkpoint, const LoadOptions& options);

/// Which unquantized matrices the options apply to, alike at load and in `turnout quantize`: the
/// decoder layers' plain linear projections that are made of whole groups.
class QuantizePolicy {
 public:
  QuantizePolicy(const Checkpoint& checkpoint, const LoadOptions& options);

  [[nodiscard]] bool takes(std::string_view module, i64 columns) const;

 private:
  Json config_;
  int multiple_ = 1;
  bool linear_ = false;        ///< Whether there is a format, and the family has such projections.
  bool usual_prefix_ = false;  ///< Whether the decoder layers go by one of `kLayerPrefixes`.
};

/// The parts of a module's name between its dots.
[[nodiscard]] std::vector<std::string_view> words_of(std::string_view module);
[[nodiscard]] bool is_number(std::string_view word);
/// Whether the name has a layer's number in it, whatever the list of layers is called.
[[nodiscard]] bool is_in_a_layer(std::string_view module);
/// Whether the name is that of a part of a vision or audio model, going by its words alone.
[[nodiscard]] bool is_in_a_tower(std::string_view module);

}  // namespace turnout::checkpoint
