#include "dtypes.hpp"

#include <algorithm>
#include <array>

namespace turnout::python {
namespace {

struct KnownType {
  std::string_view name;
  DLDataType dlpack;
  std::optional<DType> dtype = std::nullopt;
};

// Those of activations come first, because every call searches for them.
constexpr auto kKnownTypes = std::to_array<KnownType>({
    {"bfloat16", {kDLBfloat, 16, 1}, DType::BFloat16},
    {"float16", {kDLFloat, 16, 1}, DType::Float16},
    {"float32", {kDLFloat, 32, 1}, DType::Float32},
    {"int32", {kDLInt, 32, 1}, DType::Int32},
    {"int64", {kDLInt, 64, 1}, DType::Int64},
    {"uint8", kBytes, DType::UInt8},
    {"float64", {kDLFloat, 64, 1}, DType::Float64},
    {"int8", {kDLInt, 8, 1}, DType::Int8},
    {"int16", {kDLInt, 16, 1}, DType::Int16},
    {"uint16", {kDLUInt, 16, 1}, DType::UInt16},
    {"uint32", {kDLUInt, 32, 1}, DType::UInt32},
    {"uint64", {kDLUInt, 64, 1}, DType::UInt64},
    {"bool", {kDLBool, 8, 1}, DType::Bool},
    {"float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}, DType::Float8E4M3},
    {"float8_e3m4", {kDLFloat8_e3m4, 8, 1}},
    {"float8_e4m3", {kDLFloat8_e4m3, 8, 1}},
    {"float8_e4m3b11fnuz", {kDLFloat8_e4m3b11fnuz, 8, 1}},
    {"float8_e4m3fnuz", {kDLFloat8_e4m3fnuz, 8, 1}},
    {"float8_e5m2", {kDLFloat8_e5m2, 8, 1}},
    {"float8_e5m2fnuz", {kDLFloat8_e5m2fnuz, 8, 1}},
    {"float8_e8m0fnu", {kDLFloat8_e8m0fnu, 8, 1}},
    {"float4_e2m1fn_x2", kFloat4Pairs},
    {"complex32", {kDLComplex, 32, 1}},
    {"complex64", {kDLComplex, 64, 1}},
    {"complex128", {kDLComplex, 128, 1}},
});

const KnownType* find(DLDataType dtype) {
  const auto* found = std::ranges::find_if(
      kKnownTypes, [dtype](const KnownType& type) { return same_dtype(type.dlpack, dtype); });
  return found == kKnownTypes.end() ? nullptr : found;
}

}  // namespace

std::string dtype_name(DLDataType dtype) {
  if (const KnownType* type = find(dtype)) return std::string(type->name);
  return "dlpack(code=" + std::to_string(dtype.code) + ", bits=" + std::to_string(dtype.bits) +
         ", lanes=" + std::to_string(dtype.lanes) + ")";
}

std::optional<DLDataType> dtype_named(std::string_view name) {
  const auto* found = std::ranges::find(kKnownTypes, name, &KnownType::name);
  return found == kKnownTypes.end() ? std::nullopt : std::optional(found->dlpack);
}

DLDataType to_dlpack(DType dtype) {
  return std::ranges::find(kKnownTypes, std::optional(dtype), &KnownType::dtype)->dlpack;
}

std::optional<DType> to_dtype(DLDataType dtype) {
  const KnownType* type = find(dtype);
  return type == nullptr ? std::nullopt : type->dtype;
}

}  // namespace turnout::python
