// An importer turns one producer's tensors into a format, codes and scales.
#pragma once

#include <array>
#include <functional>
#include <initializer_list>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/importers/settings.hpp"
#include "checkpoint/importers/stored_matrix.hpp"
#include "checkpoint/json.hpp"

namespace turnout::checkpoint {

/// A module of a model, before any of its tensors has been seen.
struct ModuleName {
  std::string name;
  std::string class_name;  ///< Such as "Linear".
  /// Whether a regular expression matches the start of `name`. Configs use Python's dialect.
  std::function<bool(const std::string&)> matches;

  /// Whether a glob in any of these lists of `settings` matches whole words of the name.
  [[nodiscard]] bool is_listed(const Json& settings, std::initializer_list<const char*> keys) const;
};

/// One of the tensors that a config implies for a module.
struct DeclaredTensor {
  enum class Axes : u8 {
    NFirst,
    KFirst,  ///< [K,N], where an axis that would be left out has one step.
    Blocks,  ///< [N,1,K,1].
  };

  std::string suffix;  ///< It follows the module's name after a dot, unless it starts with _.
  std::optional<DType> dtype;  ///< Empty for the model's own.
  /// The weight's rows and columns for each step along its first two axes. 0 leaves that axis out.
  i64 rows = 0;
  i64 columns = 0;
  Dims last_axes = {};
  Axes axes = Axes::NFirst;
  bool required = true;  ///< Whether every checkpoint of this config has it.
  /// The elements that each step takes, where codes cross words.
  i64 row_elements = 1;
  i64 column_elements = 1;

  /// For a weight [N,K] or [E,N,K].
  [[nodiscard]] Dims shape_for(const Dims& weight) const;
  /// Its axes along N and along K, for one matrix.
  [[nodiscard]] std::optional<int> output_axis() const;
  [[nodiscard]] std::optional<int> input_axis() const;
};

/// How a config says that a module is stored.
struct Declaration {
  std::optional<Format> format = std::nullopt;  ///< Empty if it is not quantized.
  int group_size = 0;
  bool zero_points = false;
  std::vector<DeclaredTensor> tensors = {{"weight", std::nullopt, 1, 1}};
  int bits = 0;  ///< As in `LayoutOptions`.
};

/// The fewest codes of a width that fill whole 32-bit words.
struct WordRun {
  explicit WordRun(i64 bits) : codes(32 / std::gcd(bits, 32)), words(bits / std::gcd(bits, 32)) {}

  i64 codes;
  i64 words;
};

/// A module and its tensors. Stacked experts are a parameter, whose name stands for the module's.
struct Module {
  const NamedTensors& tensors;
  std::string name;
  bool transposed = false;    ///< Whether a stacked parameter is [E,K,N].
  bool headers_only = false;  ///< Read no values unless the shapes are ambiguous.
  /// The weight's, if the caller knows it. It overrides a stored shape, as a slice needs.
  std::optional<Dims> shape = std::nullopt;
  /// The rows of each matrix that was merged into this one. Each may bring its own scalar scales.
  std::vector<i64> parts = {};
};

/// A way of quantizing weights that needs no reordering of columns.
struct Scheme {
  std::string type;  ///< "int" or "float".
  i64 bits = 0;
  i64 group_size = 0;  ///< 0 for one scale per row or per tensor. FP8 in blocks has 128.
  bool zero_points = false;

  friend bool operator==(const Scheme&, const Scheme&) = default;
};

class Describer;

/// A row of the table of importers.
struct Producer {
  std::string_view quant_method;
  /// Reads the quantization config, and refuses a setting that Turnout does not apply.
  std::shared_ptr<const Importer> (*open)(const Json& settings);
  /// What ends the name of its codes in place of ".weight", and of tensors found only with those.
  std::string_view codes_suffix = {};
  std::array<std::string_view, 2> beside_codes = {};
  /// The dtype of a ".weight" that shows this producer.
  std::optional<DType> weight_dtype = std::nullopt;
  /// What ends the names of a weight's other tensors.
  std::array<std::string_view, 4> companions = {};
};

class Importer : public std::enable_shared_from_this<Importer> {
 public:
  Importer(const Producer& producer, std::vector<Scheme> schemes)
      : producer_(producer), schemes_(std::move(schemes)) {}
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;
  virtual ~Importer() = default;

  [[nodiscard]] const Producer& producer() const noexcept { return producer_; }
  /// Those that the config allows.
  [[nodiscard]] const std::vector<Scheme>& schemes() const noexcept { return schemes_; }
  [[nodiscard]] bool allows(const Scheme& scheme) const;

  /// From the config alone, for an engine that allocates parameters before it loads them.
  [[nodiscard]] virtual Declaration declare(const ModuleName& module) const = 0;
  /// From the tensors' dtypes and shapes, which must fit one of `schemes`. It evaluates no pattern
  /// of the config, so a hostile regular expression cannot stall the checkpoint reader.
  [[nodiscard]] StoredWeight describe(const Module& module) const;
  /// All the rows of one matrix as `Weight::from_codes` takes them, on the device of `codes`, which
  /// are the matrix's as stored. By default they are already in the public form.
  [[nodiscard]] virtual Codes convert(const StoredMatrix& matrix, const Array& codes) const;

 protected:
  /// For a constructor: adds to `schemes`.
  void allow(const Scheme& scheme);
  /// Refuses a module that the config gives a storage that does not load.
  virtual void check_supported(const std::string& /*module*/) const {}
  /// Fills in the weight, whose codes have been found. By default it takes FP8 and float weights.
  virtual void recognize(Describer& describer) const;

 private:
  const Producer& producer_;
  std::vector<Scheme> schemes_;
};

template <class Class>
std::shared_ptr<const Importer> make_importer(const Json& settings) {
  return std::make_shared<const Class>(settings);
}

/// The importer for a `quantization_config` or the contents of hf_quant_config.json. Without
/// either, it is that of unquantized models.
[[nodiscard]] std::shared_ptr<const Importer> open_importer(const std::optional<Json>& settings);

/// Whether any producer's weight of this module is among the tensors, whole or in part.
[[nodiscard]] bool has_weight(const NamedTensors& tensors, const std::string& module);
/// The module whose codes or values have this name, unless they are a stacked parameter.
[[nodiscard]] std::optional<std::string> module_of_weight(std::string_view name);
/// Whether the name is that of a weight's scales, zero points or the like.
[[nodiscard]] bool is_companion(std::string_view name);

}  // namespace turnout::checkpoint
