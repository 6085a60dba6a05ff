// MLX: `weight` is uint32 [N,K*bits/32], lowest bits first, beside `scales` and in the mode
// "affine" `biases`. The config has no quant_method, and may have an entry for each module, by its
// name.
#include <algorithm>
#include <limits>
#include <map>

#include "checkpoint/contents.hpp"
#include "checkpoint/family.hpp"
#include "checkpoint/importers/describer.hpp"
#include "checkpoint/importers/importer.hpp"
#include "quant/formats.hpp"

namespace turnout::checkpoint {

extern const Producer kMlx;

namespace {

struct MlxMode {
  Format format;  ///< Whose name is the mode's.
  Scheme usual;
};

const std::array<MlxMode, 4>& mlx_modes() {
  static const std::array<MlxMode, 4> modes = {{{Format::Affine, {"int", 4, 64}},
                                                {Format::Mxfp4, {"float", 4, kMxGroup}},
                                                {Format::Mxfp8, {"float", 8, kMxGroup}},
                                                {Format::Nvfp4, {"float", 4, 16}}}};
  return modes;
}

Format mlx_format(const Scheme& scheme) {
  if (scheme.type == "int") return Format::Affine;
  return std::ranges::find(mlx_modes(), scheme, &MlxMode::usual)->format;
}

/// As in MLX, what a module's entry leaves out is the default, and not the model's.
Scheme read_mlx_scheme(const Json& settings) {
  const std::string name = settings.string_or("mode", "affine");
  const auto* mode = std::ranges::find_if(
      mlx_modes(), [&](const MlxMode& one) { return to_string(one.format) == name; });
  if (mode == mlx_modes().end()) {
    settings.at("mode").reject("is ", settings.at("mode").excerpt(),
                               R"(, but only "affine", "mxfp4", "mxfp8" and "nvfp4" load)");
  }
  Scheme scheme = mode->usual;
  scheme.bits = settings.integer_or("bits", 1, 64, scheme.bits);
  scheme.group_size =
      settings.integer_or("group_size", 1, std::numeric_limits<int>::max(), scheme.group_size);
  if (mode->format != Format::Affine) {
    if (scheme == mode->usual) return scheme;
    settings.reject("has bits ", scheme.bits, " and group_size ", scheme.group_size, ", but ", name,
                    " has ", mode->usual.bits, " and ", mode->usual.group_size);
  }
  if (std::ranges::count(quant::unsigned_widths(), scheme.bits) == 0)
    settings.reject("has bits ", scheme.bits, ", but only 2, 3, 4, 5, 6 and 8 bits load");
  if (std::ranges::count(kIntegerGroups, scheme.group_size) == 0)
    settings.reject("has group_size ", scheme.group_size, ", but only 32, 64 and 128 load");
  return scheme;
}

class Mlx final : public Importer {
 public:
  explicit Mlx(const Json& settings) : Importer(kMlx, {read_mlx_scheme(settings)}) {
    for (const auto& [name, entry] : settings.members()) {
      const std::string text = entry.excerpt();
      if (text.starts_with('{')) allow(*(entries_[std::string(name)] = read_mlx_scheme(entry)));
      if (text == "true") entries_[std::string(name)] = schemes()[0];
      if (text == "false") entries_[std::string(name)] = std::nullopt;
    }
  }

  [[nodiscard]] Declaration declare(const ModuleName& module) const override {
    const bool usually = !is_in_a_tower(module.name) &&
                         (is_in_a_layer(module.name) ? is_projection(module.name)
                                                     : module.class_name == "Embedding" ||
                                                           module.name.ends_with("lm_head"));
    const std::optional<Scheme> scheme = scheme_of(module.name);
    if (!scheme || (!usually && !entries_.contains(module.name))) return {};
    const bool affine = scheme->type == "int";
    const i64 group = scheme->group_size;
    const WordRun run(scheme->bits);
    Declaration declared = {
        mlx_format(*scheme),
        static_cast<int>(group),
        false,
        {{.suffix = "weight",
          .dtype = DType::UInt32,
          .rows = 1,
          .columns = run.codes,
          .column_elements = run.words},
         {"scales", affine ? std::nullopt : std::optional(DType::UInt8), 1, group}}};
    if (!affine) return declared;
    declared.tensors.push_back({"biases", std::nullopt, 1, group});
    declared.bits = static_cast<int>(scheme->bits);
    return declared;
  }

  [[nodiscard]] Codes convert(const StoredMatrix& matrix, const Array& codes) const override {
    const StoredWeight& weight = *matrix.weight;
    if (codes.dtype() != DType::UInt32) return Importer::convert(matrix, codes);
    const Array scales = weight.scales->read(matrix.index);
    if (weight.format == Format::Affine) {
      return {.codes = codes,
              .scales = scales,
              .biases = weight.biases->read(matrix.index),
              .bits = weight.bits};
    }
    const DType type = weight.format == Format::Nvfp4 ? DType::Float8E4M3 : DType::UInt8;
    return {matrix.as_bytes(codes, 4 * codes.shape()[1]),
            view_of(scales, type, scales.shape(), scales.strides())};
  }

 private:
  [[nodiscard]] std::optional<Scheme> scheme_of(const std::string& module) const {
    const auto entry = entries_.find(module);
    return entry == entries_.end() ? schemes()[0] : entry->second;
  }

  /// Shapes do not tell 4 bits in groups of 64 from 8 in groups of 32, so the config decides. An
  /// engine's merged module has no entry, but comes with its shape.
  [[nodiscard]] Scheme stored_scheme(const Describer& describer) const {
    const Module& module = describer.module;
    const std::optional<Scheme> own = scheme_of(module.name);
    if (!own) describer.codes.reject("is packed, but the config says that it is not quantized");
    if (!module.shape || entries_.contains(module.name)) return *own;
    const NamedTensor& scales = *describer.weight.scales;
    const auto fits = [&](const Scheme& scheme) {
      const i64 columns = (*module.shape)[-1];
      return columns * scheme.bits == describer.codes.shape[-1] * 32 &&
             columns / scheme.group_size * describer.codes.element_count() ==
                 scales.element_count() * describer.codes.shape[-1] &&
             (scheme.type == "float") == (scales.dtype == DType::UInt8);
    };
    const auto found = std::ranges::find_if(schemes(), fits);
    return found == schemes().end() ? *own : *found;
  }

  void recognize(Describer& describer) const override {
    const NamedTensor& codes = describer.codes;
    if (codes.dtype != DType::UInt32) return describer.take_unquantized();
    const Module& module = describer.module;
    StoredWeight& weight = describer.weight;
    weight.transposed = false;
    describer.take_shape(32);
    weight.scales = &module.tensors.at(module.name + ".scales");
    const Scheme scheme = stored_scheme(describer);
    weight.format = mlx_format(scheme);
    weight.group_size = static_cast<int>(scheme.group_size);
    if (weight.shape[-1] % (scheme.bits * scheme.group_size) != 0) {
      codes.reject("has the shape ", codes.shape, ", which is no whole groups of ",
                   scheme.group_size, " codes of ", scheme.bits, " bits, as the config has them");
    }
    weight.shape[-1] /= scheme.bits;
    if (!describer.has_groups(scheme.group_size)) {
      describer.reject_scales(concat("one scale per ", scheme.group_size, " columns, at the ",
                                     scheme.bits, " bits that the config gives it"));
    }
    if (weight.format != Format::Affine) return require_dtype(*weight.scales, {DType::UInt8});
    weight.bits = static_cast<int>(scheme.bits);
    weight.biases = &module.tensors.at(module.name + ".biases");
    require_float(*weight.scales);
    require_float(*weight.biases);
    if (weight.biases->shape != weight.scales->shape) {
      weight.biases->reject("has the shape ", weight.biases->shape, ", but its scales have ",
                            weight.scales->shape);
    }
  }

  /// Empty for a module that is not quantized.
  std::map<std::string, std::optional<Scheme>> entries_;
};

}  // namespace

const Producer kMlx = {.quant_method = "mlx",
                       .open = make_importer<Mlx>,
                       .weight_dtype = DType::UInt32,
                       .companions = {"_proj.biases"}};

}  // namespace turnout::checkpoint
