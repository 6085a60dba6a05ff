#include "checkpoint/importers/k_first.hpp"

#include <algorithm>
#include <limits>

#include "checkpoint/contents.hpp"
#include "checkpoint/family.hpp"
#include "checkpoint/importers/column_order.hpp"
#include "checkpoint/importers/describer.hpp"
#include "checkpoint/importers/transpose_codes.hpp"

namespace turnout::checkpoint {
namespace {

constexpr i64 kWordBits = 32;

/// What holds such codes exactly.
Format k_first_format(i64 bits, bool zero_points) {
  if (bits == 4) return Format::W4;
  return bits == 8 && !zero_points ? Format::W8 : Format::Affine;
}

bool is_k_first_width(i64 bits, Packing packing) {
  return bits == 4 || (packing != Packing::Awq && (bits == 2 || bits == 3 || bits == 8));
}

/// The affine format has no scale for a whole row, so each group of this size repeats it.
constexpr int kRepeatingGroup = 32;
/// A larger group repeats its scale for each of these.
constexpr i64 kLargestGroup = 128;

void require_shape(const NamedTensor& tensor, const Dims& shape, const NamedTensor& codes) {
  if (tensor.shape == shape) return;
  tensor.reject("has the shape ", tensor.shape, ", but beside a qweight ", codes.shape,
                " it must be ", shape);
}

/// `qzeros` has a zero for each scale, so the two tell the width. Sets the weight's shape.
i64 take_k_first_shape(Describer& describer, const NamedTensor& zeros, Packing packing) {
  const NamedTensor& codes = describer.codes;
  StoredWeight& weight = describer.weight;
  describer.take_shape();
  const bool awq = packing == Packing::Awq;
  const i64 outputs = codes.shape[-1] * (awq ? 8 : 1);
  const i64 zero_bits = zeros.shape.size() == codes.shape.size() && zeros.element_count() > 0
                            ? zeros.shape[-1] * kWordBits
                            : 0;
  const i64 bits = zero_bits % outputs == 0 ? zero_bits / outputs : 0;
  if (!is_k_first_width(bits, packing)) {
    zeros.reject("has the shape ", zeros.shape, ", but the ", outputs, " outputs of a qweight ",
                 codes.shape, " need zeros of ", awq ? "4" : "2, 3, 4 or 8",
                 " bits in whole words");
  }
  weight.shape[-2] = outputs;
  if (!awq && codes.shape[-2] * kWordBits % bits != 0)
    codes.reject("has the shape ", codes.shape, ", which is no whole codes of ", bits, " bits");
  weight.shape[-1] = awq ? codes.shape[-2] : codes.shape[-2] * kWordBits / bits;
  if (awq && weight.shape[-1] % 8 != 0)
    codes.reject("has ", weight.shape[-1], " inputs, but only multiples of 8 load");
  return bits;
}

/// Sets the group size, and returns whether the config lets the zeros vary.
bool take_k_first_groups(Describer& describer, i64 bits) {
  StoredWeight& weight = describer.weight;
  const Dims& scales = weight.scales->shape;
  const i64 columns = weight.shape[-1];
  const i64 groups = scales.size() == weight.shape.size() ? scales[-2] : 0;
  bool allowed = false;
  bool asymmetric = false;
  bool whole_rows = groups == 1;
  for (const Scheme& scheme : weight.importer->schemes()) {
    const i64 group = scheme.group_size == 0 ? columns : std::min(scheme.group_size, columns);
    if (scheme.bits != bits || columns % group != 0 || groups != columns / group) continue;
    allowed = true;
    asymmetric |= scheme.zero_points;
    if (scheme.group_size > kLargestGroup && columns % kLargestGroup == 0) whole_rows = false;
  }
  if (!allowed) {
    weight.scales->reject("has the shape ", scales, ", but quantization_config has no ", bits,
                          "-bit scheme that divides ", columns,
                          " inputs into as many whole groups");
  }
  weight.group_size =
      whole_rows ? kPerRow : static_cast<int>(std::min(columns / groups, kLargestGroup));
  return asymmetric;
}

void take_k_first_format(Describer& describer, const NamedTensor& zeros, i64 bits) {
  StoredWeight& weight = describer.weight;
  const bool asymmetric = take_k_first_groups(describer, bits);
  weight.format = k_first_format(bits, asymmetric);
  (asymmetric ? weight.zero_points : weight.middle_zero_points) = &zeros;
  if (weight.format != Format::Affine) return;
  weight.zero_points = &zeros;
  weight.bits = static_cast<int>(bits);
  if (weight.group_size != kPerRow) return;
  const i64 columns = weight.shape[-1];
  if (columns % kRepeatingGroup != 0) {
    describer.codes.reject("has ", columns, " inputs, but at ", bits, " bits only multiples of ",
                           kRepeatingGroup, " load");
  }
  const bool one_group = describer.has_scheme({"int", bits, columns, asymmetric});
  weight.group_size = one_group ? static_cast<int>(columns) : kRepeatingGroup;
}

/// The zeros [G,N]. As int8 they are less the middle code, which signed codes are offset by.
Array unpack_zeros(const NamedTensor& tensor, const Array& words, Packing packing, int bits,
                   DType dtype) {
  const WordRun run(bits);
  const u32 top = (u32{1} << bits) - 1;
  const u32 less = packing == Packing::GptqV1 ? 1 : 0;
  const u32 middle = dtype == DType::Int8 ? (top + 1) / 2 : 0;
  Array zeros(dtype, {words.shape()[0], words.shape()[1] * kWordBits / bits});
  const auto* stored = static_cast<const u32*>(words.data());
  auto* unpacked = static_cast<u8*>(zeros.data());
  const i64 count = words.element_count() / run.words;
  u32 highest = 0;
  for (int place = 0; place < run.codes; ++place) {
    const int output = packing == Packing::Awq ? kAwqOrder[place] : place;
    const u32* first = stored + place * bits / kWordBits;
    const u32* last = stored + (place * bits + bits - 1) / kWordBits;
    for (i64 index = 0; index < count; ++index) {
      const u64 both = first[index * run.words] | u64{last[index * run.words]} << kWordBits;
      const u32 zero = (both >> place * bits % kWordBits & top) + less;
      highest = std::max(highest, zero);
      unpacked[index * run.codes + output] = static_cast<u8>(zero - middle);
    }
  }
  // Some readers wrap it, some carry it into the next zero, and some do neither.
  if (highest > top) {
    tensor.reject("holds ", top, ", which in the format \"gptq\" may be a zero of 0 or of ",
                  top + 1, "; save the model as \"gptq_v2\"");
  }
  return zeros;
}

/// Readers disagree on whether to apply such zeros, which come of mislabelling their convention.
void require_middle_zeros(const NamedTensor& tensor, const Array& zeros, int bits) {
  const auto* begin = static_cast<const signed char*>(zeros.data());
  const auto* end = begin + zeros.element_count();
  const int middle = 1 << (bits - 1);
  const int less = zeros.dtype() == DType::Int8 ? middle : 0;
  const auto* other =
      std::find_if(begin, end, [&](signed char zero) { return zero + less != middle; });
  if (other == end) return;
  tensor.reject("gives a zero of ", *other + less, ", but quantization_config says that the ",
                "weight is symmetric, with zeros of ", middle, "; is its format labelled wrongly?");
}

}  // namespace

Scheme read_integer_scheme(const Json& settings, Packing packing, const Scheme& base) {
  const bool awq = packing == Packing::Awq;
  const i64 most = std::numeric_limits<int>::max();
  const i64 group = settings.integer_or("group_size", -1, most, base.group_size);
  Scheme scheme = {
      "int", settings.integer_or("bits", 1, 64, base.bits), std::max<i64>(group, 0),
      !settings.boolean_or("sym", !settings.boolean_or("zero_point", base.zero_points))};
  if (!is_k_first_width(scheme.bits, packing)) {
    settings.reject("has bits ", scheme.bits, ", but only ",
                    awq ? "4 bits load in AWQ's packing" : "2, 3, 4 and 8 bits load");
  }
  if (group > 0 && group % kLargestGroup != 0 && std::ranges::count(kIntegerGroups, group) == 0)
    settings.reject("has group_size ", group, ", but only 32, 64, multiples of 128 and -1 load");
  return scheme;
}

const SchemeOverride* find_override(const std::vector<SchemeOverride>& overrides,
                                    const ModuleName& module) {
  const SchemeOverride* found = nullptr;
  for (const SchemeOverride& candidate : overrides) {
    if (!module.matches(candidate.pattern)) continue;
    if (found != nullptr && found->scheme != candidate.scheme) {
      candidate.entry.reject("and the pattern '", found->pattern, "' both match '", module.name,
                             "', and give it different schemes");
    }
    found = &candidate;
  }
  return found;
}

bool is_quantized_by_default(const std::string& module) {
  return is_in_a_layer(module) && !is_in_a_tower(module) && is_projection(module);
}

Declaration KFirstImporter::declare(const ModuleName& module) const {
  const std::optional<Scheme> scheme = scheme_of(module);
  if (!scheme) return {};
  const WordRun run(scheme->bits);
  const i64 group = scheme->group_size;
  const bool awq = packing_ == Packing::Awq;
  constexpr auto kKFirst = DeclaredTensor::Axes::KFirst;
  // Tensors do not tell a symmetric module from its asymmetric neighbour, so both get zero points.
  const bool asymmetric = allows({"int", scheme->bits, group, true});
  const Format format = k_first_format(scheme->bits, asymmetric);
  const bool affine = format == Format::Affine;
  const int whole_row = affine ? kRepeatingGroup : kPerRow;
  Declaration declared = {format,
                          group > 0 ? static_cast<int>(std::min(group, kLargestGroup)) : whole_row,
                          asymmetric || affine,
                          {{"qweight",
                            DType::Int32,
                            awq ? run.codes : 1,
                            awq ? 1 : run.codes,
                            {},
                            kKFirst,
                            true,
                            1,
                            run.words},
                           {"qzeros", DType::Int32, run.codes, group, {}, kKFirst, true, run.words},
                           // As these producers write them, whatever the model's type.
                           {"scales", DType::Float16, 1, group, {}, kKFirst}},
                          affine ? static_cast<int>(scheme->bits) : 0};
  if (!awq) {
    declared.tensors.push_back({.suffix = "g_idx",
                                .dtype = DType::Int32,
                                .columns = 1,
                                .required = may_reorder_ && group > 0});
  }
  return declared;
}

void KFirstImporter::recognize(Describer& describer) const {
  const NamedTensor& codes = describer.codes;
  const Module& module = describer.module;
  if (codes.name != module.name + ".qweight") return Importer::recognize(describer);
  StoredWeight& weight = describer.weight;
  const NamedTensor& zeros = module.tensors.at(module.name + ".qzeros");
  weight.scales = &module.tensors.at(module.name + ".scales");
  require_dtype(codes, {DType::Int32});
  require_dtype(zeros, {DType::Int32});
  require_float(*weight.scales);

  const i64 bits = take_k_first_shape(describer, zeros, packing_);
  take_k_first_format(describer, zeros, bits);
  Dims shape = weight.shape;
  shape[-2] = weight.scales->shape[-2];
  shape[-1] = weight.shape[-2];
  require_shape(*weight.scales, shape, codes);
  shape[-1] = shape[-1] * bits / kWordBits;
  require_shape(zeros, shape, codes);
  describer.require_whole_parts(zeros, WordRun(bits).codes);

  const bool needs_order = may_reorder_ && weight.scales->shape[-2] > 1;
  if (!needs_order && !module.tensors.contains(module.name + ".g_idx")) return;
  const NamedTensor& order = *(weight.group_index = &module.tensors.at(module.name + ".g_idx"));
  require_dtype(order, {DType::Int32, DType::Int64});
  // Merged matrices may each bring their own.
  const i64 columns = weight.shape[-1];
  const bool each = !module.parts.empty() && order.shape.size() > 0 &&
                    order.shape[-1] == columns * std::ssize(module.parts);
  const i64 length = each ? order.shape[-1] : columns;
  require_shape(order, weight.is_stack() ? Dims{weight.shape[0], length} : Dims{length}, codes);
  weight.reordered = needs_order;
  // Where only the headers were fetched, the values read as zeros.
  if (needs_order && module.headers_only && !is_all_zero(order))
    static_cast<void>(has_groups_in_order(weight));  // It refuses groups that cannot be sorted.
}

Codes KFirstImporter::convert(const StoredMatrix& matrix, const Array& codes) const {
  const StoredWeight& weight = *matrix.weight;
  if (codes.dtype() != DType::Int32) return Importer::convert(matrix, codes);
  if (weight.group_index != nullptr && !weight.reordered)
    require_groups_in_order(weight, matrix.index);
  const bool affine = weight.format == Format::Affine;
  const int bits = affine ? weight.bits : (weight.format == Format::W8 ? 8 : 4);
  const bool symmetric = weight.middle_zero_points != nullptr;
  const NamedTensor& stored = symmetric ? *weight.middle_zero_points : *weight.zero_points;
  const Array zeros = unpack_zeros(stored, contiguous_on(Device::cpu(), stored.read(matrix.index)),
                                   packing_, bits, affine ? DType::UInt8 : DType::Int8);
  if (symmetric) require_middle_zeros(stored, zeros, bits);

  const auto order = weight.reordered ? std::optional(column_order(matrix)) : std::nullopt;
  const Array sorted = order ? sort_columns(codes, bits, *order) : codes;
  const Array words =
      packing_ == Packing::Awq ? transpose_nibbles(sorted) : transpose_words(sorted);
  const auto by_row = [&](const Array& groups) {
    const i64 count = groups.shape()[0];
    const i64 rows = weight.shape[-2];
    const i64 repeats = weight.group_size > 0 ? weight.shape[-1] / weight.group_size / count : 1;
    if (repeats == 1) return transposed_view(groups);
    const Dims& strides = groups.strides();
    const Array repeated = contiguous_on(
        groups.device(),
        view_of(groups, groups.dtype(), {rows, count, repeats}, {strides[1], strides[0], 0}));
    if (repeated.device().is_cuda()) synchronize(repeated.device());
    return view_of(repeated, groups.dtype(), {rows, count * repeats}, {count * repeats, 1});
  };
  Codes converted = {.codes = affine ? words : matrix.as_bytes(words, weight.shape[-1] * bits / 8),
                     .scales = by_row(weight.scales->read(matrix.index)),
                     .bits = weight.bits,
                     .column_order = order};
  if (weight.zero_points != nullptr)
    converted.zero_points = by_row(contiguous_on(codes.device(), zeros));
  return converted;
}

}  // namespace turnout::checkpoint
