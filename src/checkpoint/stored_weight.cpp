#include "checkpoint/stored_weight.hpp"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string_view>

namespace turnout::checkpoint {
namespace {

constexpr int kNvfp4Group = 16;
constexpr int kMxfp4Group = 32;
constexpr const char* kFormatsThatLoad = "NVFP4, 8-bit integers and unquantized weights load";

/// Activations and the KV cache stay 16-bit here, so their scales have nothing to act on.
constexpr std::array<std::string_view, 10> kActivationTensors = {"input_scale",
                                                                 "input_global_scale",
                                                                 "input_zero_point",
                                                                 "output_scale",
                                                                 "output_zero_point",
                                                                 "q_scale",
                                                                 "k_scale",
                                                                 "v_scale",
                                                                 "k_bias",
                                                                 "v_bias"};

/// Stacked experts are parameters, not modules, so their names lack the ".weight".
std::string codes_name(const TensorStore& store, const std::string& module) {
  for (const char* suffix : {".weight_packed", ".weight", ""}) {
    if (store.contains(module + suffix)) return module + suffix;
  }
  // It is missing. The tensors that remain tell which name the error should give.
  const bool packed =
      store.contains(module + ".weight_global_scale") || store.contains(module + ".weight_shape");
  return module + (packed ? ".weight_packed" : ".weight");
}

void require_dtype(const StoredTensor& tensor, std::initializer_list<DType> allowed) {
  if (std::ranges::count(allowed, tensor.dtype) > 0) return;
  std::string names;
  for (const DType dtype : allowed) names.append(names.empty() ? "" : " or ") += to_string(dtype);
  tensor.reject("has the dtype ", tensor.dtype_name, ", but it must be ", names);
}

void require_float(const StoredTensor& tensor) {
  require_dtype(tensor, {DType::BFloat16, DType::Float16, DType::Float32});
}

void require_producer(const StoredTensor& codes, const Quantization& quantization,
                      Producer producer) {
  if (quantization.producer == producer) return;
  codes.reject("is ", codes.dtype_name, ", as ", producer,
               " stores it, but the checkpoint's quant_method is ", quantization.producer);
}

void require_scheme(const StoredTensor& codes, const Quantization& quantization,
                    const Scheme& scheme) {
  if (std::ranges::count(quantization.schemes, scheme) > 0) return;
  codes.reject(
      "is stored as symmetric ", scheme.bits, "-bit ", scheme.type, " with ",
      scheme.group_size == 0 ? "no groups" : "groups of " + std::to_string(scheme.group_size),
      ", but quantization_config has no such scheme free of zero points and actorder");
}

Dims with_columns(Dims shape, i64 columns) {
  shape[-1] = columns;
  return shape;
}

/// Whether `tensor` has `count` values for each matrix of `weight`.
bool has_per_matrix(const StoredTensor& tensor, const StoredWeight& weight, i64 count) {
  const i64 matrices = weight.is_stack() ? weight.shape[0] : 1;
  return tensor.element_count() == matrices * count &&
         (matrices == 1 || tensor.shape[0] == matrices);
}

void describe_dense(StoredWeight& weight) {
  if (weight.codes->dtype_name.starts_with("F8_")) {
    weight.codes->reject("is FP8, which is not supported; ", kFormatsThatLoad);
  }
  require_float(*weight.codes);
  weight.format = weight.codes->dtype == DType::Float16 ? Format::Float16 : Format::BFloat16;
}

void describe_nvfp4(StoredWeight& weight, const TensorStore& store, const char* global_suffix) {
  weight.format = Format::Nvfp4;
  weight.group_size = kNvfp4Group;
  weight.shape[-1] *= 2;
  const StoredTensor& scales = *(weight.scales = &store.at(weight.module + ".weight_scale"));
  const bool exponents = scales.dtype == DType::UInt8 || scales.dtype_name == "F8_E8M0";
  if (exponents && scales.shape == with_columns(weight.shape, weight.shape[-1] / kMxfp4Group)) {
    weight.codes->reject("is MXFP4, which is not supported; ", kFormatsThatLoad);
  }
  require_dtype(scales, {DType::Float8E4M3});
  if (weight.shape[-1] % kNvfp4Group != 0 ||
      scales.shape != with_columns(weight.shape, weight.shape[-1] / kNvfp4Group)) {
    scales.reject("has the shape ", scales.shape, ", but an NVFP4 weight ", weight.shape,
                  " has one scale per ", kNvfp4Group, " columns");
  }
  const StoredTensor& global = *(weight.global_scale = &store.at(weight.module + global_suffix));
  require_float(global);
  // Fusing gate with up keeps the global scale of each.
  const bool per_half = weight.shape[-2] % 2 == 0 && has_per_matrix(global, weight, 2);
  if (global.element_count() != 1 && !has_per_matrix(global, weight, 1) && !per_half) {
    global.reject("has the shape ", global.shape, ", but a weight ", weight.shape,
                  " has one global scale per matrix");
  }
}

void describe_int8(StoredWeight& weight, const TensorStore& store,
                   const Quantization& quantization) {
  weight.format = Format::W8;
  weight.group_size = kPerRow;
  const i64 columns = weight.shape[-1];
  const StoredTensor& scales = *(weight.scales = &store.at(weight.module + ".weight_scale"));
  require_float(scales);
  if (scales.shape == with_columns(weight.shape, 1) || has_per_matrix(scales, weight, 1)) {
    // A single group across the whole row looks the same.
    if (std::ranges::count(quantization.schemes, Scheme{"int", 8, columns}) > 0) return;
    return require_scheme(*weight.codes, quantization, {"int", 8, 0});
  }
  for (const int group : {32, 64, 128}) {
    if (columns % group == 0 && scales.shape == with_columns(weight.shape, columns / group)) {
      weight.group_size = group;
      return require_scheme(*weight.codes, quantization, {"int", 8, group});
    }
  }
  scales.reject("has the shape ", scales.shape, ", but an 8-bit weight ", weight.shape,
                " needs a scale per 32, 64 or 128 columns, per row or per matrix");
}

/// weight_shape holds [N,K], or several of them where matrices were stacked or fused.
void describe_words(StoredWeight& weight, const TensorStore& store) {
  const StoredTensor& stored =
      *(weight.original_shape = &store.at(weight.module + ".weight_shape"));
  require_dtype(stored, {DType::Int64, DType::Int32});
  const i64 count = stored.element_count();
  if (count < 2) stored.reject("has the shape ", stored.shape, ", but it must hold [N, K]");
  const Array values = stored.read();
  const i64 columns = stored.dtype == DType::Int64
                          ? static_cast<const i64*>(values.data())[count - 1]
                          : static_cast<const std::int32_t*>(values.data())[count - 1];
  const i64 words = weight.shape[-1];
  if (columns <= 4 * (words - 1) || columns > 4 * words) {
    weight.codes->reject("has ", words, " words a row for the ", columns,
                         " columns of its weight_shape, but of packed integers only 8-bit load");
  }
  weight.shape[-1] = columns;
}

Packing identify_packing(const StoredTensor& codes, const Quantization& quantization) {
  const bool packed = codes.name.ends_with(".weight_packed");
  if (!packed && codes.dtype == DType::UInt8) {
    require_producer(codes, quantization, Producer::ModelOpt);
    return Packing::Nvfp4Multiplied;
  }
  if (!packed && codes.dtype != DType::Int8) return Packing::Dense;
  require_producer(codes, quantization, Producer::CompressedTensors);
  if (!packed) return Packing::Int8;
  require_dtype(codes, {DType::UInt8, DType::Int32});
  return codes.dtype == DType::UInt8 ? Packing::Nvfp4Divided : Packing::Int8InWords;
}

}  // namespace

bool has_weight(const TensorStore& store, const std::string& module) {
  return store.contains(codes_name(store, module));
}

StoredWeight find_weight(const TensorStore& store, const Quantization& quantization,
                         const std::string& module) {
  const StoredTensor& codes = store.at(codes_name(store, module));
  if (codes.shape.size() < 2 || codes.shape.size() > 3 || codes.element_count() == 0) {
    codes.reject("has the shape ", codes.shape, ", but a weight is a non-empty [N,K] or [E,N,K]");
  }
  // These come first, as they explain why the rest would not match any scheme.
  for (const char* suffix : {".weight_zero_point", ".weight_g_idx"}) {
    if (store.contains(module + suffix)) refuse_unless_harmless(store.at(module + suffix));
  }
  StoredWeight weight{.module = module,
                      .packing = identify_packing(codes, quantization),
                      .shape = codes.shape,
                      .codes = &codes};
  switch (weight.packing) {
    case Packing::Dense:
      describe_dense(weight);
      break;
    case Packing::Nvfp4Multiplied:
      describe_nvfp4(weight, store, ".weight_scale_2");
      break;
    case Packing::Nvfp4Divided:
      describe_nvfp4(weight, store, ".weight_global_scale");
      require_scheme(codes, quantization, {"float", 4, kNvfp4Group});
      break;
    case Packing::Int8InWords:
      describe_words(weight, store);
      [[fallthrough]];
    case Packing::Int8:
      describe_int8(weight, store, quantization);
      break;
  }
  return weight;
}

void refuse_unless_harmless(const StoredTensor& unused) {
  const std::string_view last = std::string_view(unused.name).substr(unused.name.rfind('.') + 1);
  if (std::ranges::count(kActivationTensors, last) > 0) return;
  unused.reject("would change the result, and Turnout does not apply it");
}

}  // namespace turnout::checkpoint
