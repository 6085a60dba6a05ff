// compressed-tensors, which llm-compressor writes. Its global scale divides. Its packed integers
// are offset by 8 or 128 and fill int32 words from the low bits, so their bytes are in order.
#include <algorithm>
#include <limits>
#include <utility>

#include "base/rows.hpp"
#include "checkpoint/importers/describer.hpp"
#include "checkpoint/importers/importer.hpp"

namespace turnout::checkpoint {

extern const Producer kCompressedTensors;

namespace {

constexpr int kZeroPointsPerWord = 8;

// The config.

void refuse_sparse_storage(const Json& settings) {
  const std::optional<Json> sparsity = settings.find("sparsity_config");
  if (sparsity && sparsity->string_or("format", "dense") != "dense") {
    sparsity->reject("has the format ", sparsity->at("format").excerpt(),
                     ", but only weights stored \"dense\" load");
  }
}

/// Empty if the weights need weight_g_idx, or have blocks of another size.
std::optional<Scheme> read_scheme(const Json& weights) {
  const std::optional<Json> order = weights.find("actorder");
  const std::string spelling = order ? order->excerpt() : "";
  const bool reorders = spelling == "true" || spelling == "\"group\"" || spelling == "\"dynamic\"";
  const std::optional<Json> block = weights.find("block_structure");
  if (reorders || (block && !is_fp8_block(*block))) return std::nullopt;
  // A group size of -1 is another spelling of one scale per row.
  const i64 group = weights.integer_or("group_size", -1, std::numeric_limits<int>::max(), 0);
  return Scheme{weights.string_or("type", "int"), weights.integer_or("num_bits", 1, 64, 8),
                block ? kFp8Block : std::max<i64>(group, 0),
                !weights.boolean_or("symmetric", true)};
}

std::vector<Scheme> read_schemes(const Json& settings) {
  refuse_sparse_storage(settings);
  std::vector<Scheme> schemes;
  for (const auto& [name, group] : members_of(settings, "config_groups")) {
    const std::optional<Json> weights = group.find("weights");
    if (const auto scheme = weights ? read_scheme(*weights) : std::nullopt)
      schemes.push_back(*scheme);
  }
  return schemes;
}

/// 0 for the module's name, 1 for a regular expression and 2 for its class. The lowest wins.
std::optional<int> match_rank(const ModuleName& module, const std::string& target) {
  if (target == module.name) return 0;
  if (target.starts_with("re:") && module.matches(target.substr(3))) return 1;
  return target == module.class_name ? std::optional(2) : std::nullopt;
}

std::optional<Json> group_of(const Json& settings, const ModuleName& module) {
  for (const Json& ignored : settings.list("ignore")) {
    if (match_rank(module, ignored.string())) return std::nullopt;
  }
  std::optional<Json> chosen;
  std::pair<int, std::string> best;
  for (const auto& [name, group] : members_of(settings, "config_groups")) {
    for (const Json& target : group.list("targets")) {
      const std::optional<int> rank = match_rank(module, target.string());
      if (!rank || (chosen && std::pair(*rank, target.string()) > best)) continue;
      best = {*rank, target.string()};
      chosen = group;
    }
  }
  return chosen;
}

/// Empty for a scheme that does not load.
std::optional<Declaration> declare_weights(const Scheme& scheme, bool per_tensor, bool packed) {
  if (scheme == Scheme{"float", 4, 16}) {
    return Declaration{Format::Nvfp4,
                       16,
                       false,
                       {{"weight_packed", DType::UInt8, 1, 2},
                        {"weight_scale", DType::Float8E4M3, 1, 16},
                        {"weight_global_scale", DType::Float32, 0, 0, {1}}}};
  }
  if (scheme == Scheme{"float", 4, 32}) {
    return Declaration{
        Format::Mxfp4,
        32,
        false,
        {{"weight_packed", DType::UInt8, 1, 2}, {"weight_scale", DType::UInt8, 1, 32}}};
  }
  if (scheme == Scheme{"float", 8, kMxGroup}) {
    return Declaration{
        Format::Mxfp8,
        kMxGroup,
        false,
        {{"weight", DType::Float8E4M3, 1, 1}, {"weight_scale", DType::UInt8, 1, kMxGroup}}};
  }
  const i64 group = scheme.group_size;
  const int group_size = group > 0 ? static_cast<int>(group) : kPerRow;
  DeclaredTensor scales = {"weight_scale", std::nullopt, per_tensor ? 0 : 1, group,
                           group > 0 ? Dims{} : Dims{1}};
  if (scheme == Scheme{"float", 8, 0} || scheme == Scheme{"float", 8, kFp8Block}) {
    scales.dtype = DType::Float32;
    if (group > 0) scales.rows = kFp8Block;
    return Declaration{
        Format::Fp8, group_size, false, {{"weight", DType::Float8E4M3, 1, 1}, scales}};
  }
  const bool loads = scheme.bits == 4 || (scheme.bits == 8 && !scheme.zero_points);
  if (scheme.type != "int" || !loads ||
      (group > 0 && std::ranges::count(kIntegerGroups, group) == 0))
    return std::nullopt;
  Declaration declared = {scheme.bits == 8 ? Format::W8 : Format::W4,
                          group_size,
                          scheme.zero_points,
                          {{"weight", DType::Int8, 1, 1}, scales}};
  if (packed) {
    declared.tensors[0] = {"weight_packed", DType::Int32, 1, 32 / scheme.bits};
    declared.tensors.push_back({"weight_shape", DType::Int64, 0, 0, {2}});
  }
  if (scheme.zero_points) {
    declared.tensors.push_back({"weight_zero_point", packed ? DType::Int32 : DType::Int8,
                                packed ? kZeroPointsPerWord : 1, group, scales.last_axes});
  }
  return declared;
}

void declare_inputs(const Json& inputs, std::vector<DeclaredTensor>& tensors) {
  if (inputs.string_or("strategy", "") == "tensor_group") {
    tensors.push_back({"input_global_scale", DType::Float32, 0, 0, {1}});
  } else if (!inputs.boolean_or("dynamic", false)) {
    tensors.push_back({"input_scale", DType::Float32, 0, 0, {1}});
    if (!inputs.boolean_or("symmetric", true))
      tensors.push_back({"input_zero_point", DType::Int8, 0, 0, {1}});
  }
}

// The tensors.

/// The one width of packed integers that the config allows for these scales, or 0.
int only_word_bits(const Describer& describer) {
  const Dims& scales = describer.required("scale").shape;
  i64 found = 0;
  for (const Scheme& scheme : describer.weight.importer->schemes()) {
    if (scheme.type != "int" || (scheme.bits != 4 && scheme.bits != 8)) continue;
    const i64 columns = describer.weight.shape[-1] * (32 / scheme.bits);
    if (scales.size() == 0 ||
        scales[-1] != (scheme.group_size == 0 ? 1 : columns / scheme.group_size))
      continue;
    if (found != 0 && found != scheme.bits) return 0;
    found = scheme.bits;
  }
  return static_cast<int>(found);
}

/// K. weight_shape holds [N,K], or several of them where matrices were stacked or fused.
i64 unpacked_columns(const Describer& describer) {
  if (describer.module.shape) return (*describer.module.shape)[-1];
  const NamedTensor& stored = describer.required("shape");
  require_dtype(stored, {DType::Int64, DType::Int32});
  const i64 count = stored.element_count();
  if (count < 2) stored.reject("has the shape ", stored.shape, ", but it must hold [N, K]");
  if (const int bits = describer.module.headers_only ? only_word_bits(describer) : 0; bits != 0)
    return describer.weight.shape[-1] * (32 / bits);
  return any_ints(contiguous_on(Device::cpu(), stored.read(std::nullopt)))[count - 1];
}

/// Returns the width of the codes in the words, and sets K.
int take_words(Describer& describer) {
  StoredWeight& weight = describer.weight;
  weight.original_shape = describer.optional("shape");
  const i64 words = weight.shape[-1];
  const i64 columns = unpacked_columns(describer);
  const bool has_8 = std::ranges::any_of(weight.importer->schemes(), [](const Scheme& scheme) {
    return scheme.type == "int" && scheme.bits == 8;
  });
  for (const int bits : {has_8 ? 8 : 4, has_8 ? 4 : 8}) {
    if (columns <= 32 / bits * (words - 1) || columns > 32 / bits * words ||
        columns * bits % 8 != 0)
      continue;
    weight.shape[-1] = columns;
    return bits;
  }
  describer.codes.reject(
      "has ", words, " words a row for the ", columns,
      " columns of its weight, but of packed integers only 8-bit and pairs of 4-bit load");
}

/// Whether the config has such integers, once the weight's groups are known.
bool has_integers(const Describer& describer, int bits, bool zero_points) {
  const StoredWeight& weight = describer.weight;
  if (weight.group_size != kPerRow)
    return describer.has_scheme({"int", bits, weight.group_size, zero_points});
  // A single group across the whole row looks the same as no groups.
  return describer.has_scheme({"int", bits, 0, zero_points}) ||
         describer.has_scheme({"int", bits, weight.shape[-1], zero_points});
}

/// Bytes do not show the width of their codes. If the config has both, 8 bits hold either exactly.
int byte_bits(const Describer& describer) {
  if (describer.optional("zero_point") != nullptr && has_integers(describer, 4, true)) return 4;
  if (has_integers(describer, 8, false)) return 8;
  return has_integers(describer, 4, false) || has_integers(describer, 4, true) ? 4 : 8;
}

void take_integers(Describer& describer, bool packed) {
  StoredWeight& weight = describer.weight;
  const int word_bits = packed ? take_words(describer) : 0;
  weight.format = word_bits == 4 ? Format::W4 : Format::W8;
  weight.scales = &describer.required("scale");
  require_float(*weight.scales);
  weight.group_size = kPerRow;
  for (const int group : kIntegerGroups) {
    if (weight.shape[-1] > group && describer.has_groups(group)) weight.group_size = group;
  }
  const int bits = packed ? word_bits : byte_bits(describer);
  if (bits == 4) weight.format = Format::W4;

  const DType zeros_dtype = packed ? DType::Int32 : DType::Int8;
  const bool asymmetric = bits == 4 && has_integers(describer, bits, true);
  if (const NamedTensor* zeros = describer.optional("zero_point");
      zeros != nullptr && bits == 4 && zeros->dtype == zeros_dtype && (packed || asymmetric)) {
    weight.zero_points = zeros;
  } else if (zeros != nullptr) {
    refuse_unless_harmless(*zeros);
  }
  if (weight.group_size == kPerRow && !describer.has_no_groups())
    describer.reject_scales("a scale per 32, 64 or 128 columns, per row or per matrix");
  const int group = std::max(weight.group_size, 0);
  if (!has_integers(describer, bits, weight.zero_points != nullptr)) {
    if (asymmetric) require_dtype(describer.required("zero_point"), {zeros_dtype});
    describer.require_scheme({"int", bits, group, weight.zero_points != nullptr});
  }

  if (weight.zero_points == nullptr) return;
  const i64 rows = packed ? kZeroPointsPerWord : 1;
  Dims zeros_shape = describer.grouped(group == 0 ? weight.shape[-1] : group, rows);
  if (weight.transposed) std::swap(zeros_shape[1], zeros_shape[2]);
  if (weight.zero_points->shape != zeros_shape) {
    weight.zero_points->reject("has the shape ", weight.zero_points->shape, ", but the weight ",
                               weight.shape, " needs ", zeros_shape);
  }
  describer.require_whole_parts(*weight.zero_points, rows);
}

/// In words they are packed along N, and offset by 8.
Array unpack_zero_points(const StoredMatrix& matrix) {
  const Array stored = matrix.weight->zero_points->read(matrix.index);
  if (stored.dtype() == DType::Int8) return matrix.as_rows(stored);
  const Array words = contiguous_on(Device::cpu(), stored);
  const i64 groups = words.shape()[1];
  const Array zeros(DType::Int8, {matrix.weight->shape[-2], groups});
  for (i64 i = 0; i < zeros.element_count(); ++i) {
    const i64 row = i / groups;
    const u32 word =
        static_cast<const u32*>(words.data())[row / kZeroPointsPerWord * groups + i % groups];
    static_cast<signed char*>(zeros.data())[i] =
        static_cast<signed char>(static_cast<int>(word >> row % kZeroPointsPerWord * 4 & 0xfU) - 8);
  }
  return contiguous_on(stored.device(), zeros);
}

class CompressedTensors final : public Importer {
 public:
  explicit CompressedTensors(const Json& settings)
      : Importer(kCompressedTensors, read_schemes(settings)), settings_(settings) {}

  [[nodiscard]] Declaration declare(const ModuleName& module) const override {
    const std::optional<Json> group = group_of(settings_, module);
    const std::optional<Json> weights = group ? group->find("weights") : std::nullopt;
    if (!weights) return {};
    const std::optional<Json> inputs = group->find("input_activations");
    const std::string storage = group->string_or("format", settings_.string_or("format", ""));
    const bool inferred = storage.empty() || storage == "mixed-precision";
    const std::optional<Scheme> scheme = read_scheme(*weights);
    std::optional<Declaration> declared;
    if (scheme && (inferred || storage.ends_with("-quantized"))) {
      declared = declare_weights(*scheme, weights->string_or("strategy", "") == "tensor",
                                 inferred ? !inputs : storage == "pack-quantized");
    }
    // Float scales for groups of 32 would not survive in the bytes of exponents.
    if (declared && declared->format == Format::Mxfp8 && storage != "mxfp8-quantized" &&
        !weights->string_or("scale_dtype", "").ends_with("uint8"))
      declared.reset();
    if (!declared) {
      std::string chosen = "format " + json_string(storage);
      for (const char* key :
           {"type", "num_bits", "symmetric", "group_size", "block_structure", "actorder"}) {
        if (const std::optional<Json> value = weights->find(key))
          chosen += concat(", ", key, " ", value->excerpt());
      }
      weights->reject("gives '", module.name, "' a scheme that is not supported: ", chosen);
    }
    // As in `byte_bits`.
    if (declared->tensors[0].dtype == DType::Int8 && !scheme->zero_points &&
        allows({"int", 8, scheme->group_size}))
      declared->format = Format::W8;
    if (inputs) declare_inputs(*inputs, declared->tensors);
    return *declared;
  }

  [[nodiscard]] Codes convert(const StoredMatrix& matrix, const Array& codes) const override {
    const StoredWeight& weight = *matrix.weight;
    const i64 bytes = weight.shape[-1] / (weight.format == Format::W4 ? 2 : 1);
    Codes converted = {codes.dtype() == DType::Int32 ? matrix.as_bytes(codes, bytes)
                                                     : matrix.as_rows(codes)};
    if (weight.scales != nullptr) converted.scales = matrix.scales();
    if (weight.global_scale != nullptr)
      converted.global_scale = matrix.per_row(*weight.global_scale, /*reciprocal=*/true);
    if (weight.zero_points != nullptr) converted.zero_points = unpack_zero_points(matrix);
    return converted;
  }

 private:
  void recognize(Describer& describer) const override {
    // This comes first, since it explains why the rest matches no scheme.
    if (const NamedTensor* order = describer.optional("g_idx")) refuse_unless_harmless(*order);
    const NamedTensor& codes = describer.codes;
    const bool packed = codes.name == describer.module.name + ".weight_packed";
    if (!packed && codes.dtype != DType::Int8) return Importer::recognize(describer);
    if (packed) require_dtype(codes, {DType::UInt8, DType::Int32});
    describer.take_shape(codes.dtype == DType::UInt8 ? 2 : 1);
    if (codes.dtype != DType::UInt8) return take_integers(describer, packed);
    const NamedTensor& scales = describer.required("scale");
    if (scales.dtype == DType::UInt8)
      return describer.take_fp4(Format::Mxfp4, scales, DType::UInt8);
    describer.take_fp4(Format::Nvfp4, scales, DType::Float8E4M3);
    describer.take_global_scale("global_scale");
  }

  Json settings_;
};

}  // namespace

const Producer kCompressedTensors = {
    .quant_method = "compressed-tensors",
    .open = make_importer<CompressedTensors>,
    .codes_suffix = ".weight_packed",
    .beside_codes = {".weight_global_scale", ".weight_shape"},
    .weight_dtype = DType::Int8,
    .companions = {"_global_scale", "weight_shape", "weight_zero_point", "weight_g_idx"}};

}  // namespace turnout::checkpoint
