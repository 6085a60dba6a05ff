#include "checkpoint/importers/importer.hpp"

#include <fnmatch.h>

#include <algorithm>

#include "checkpoint/importers/describer.hpp"

namespace turnout::checkpoint {

bool ModuleName::is_listed(const Json& settings, std::initializer_list<const char*> keys) const {
  const std::string dotted = "." + name + ".";
  for (const char* key : keys) {
    for (const Json& glob : settings.list(key)) {
      if (fnmatch(("*." + glob.string() + ".*").c_str(), dotted.c_str(), FNM_NOESCAPE) == 0)
        return true;
    }
  }
  return false;
}

Dims DeclaredTensor::shape_for(const Dims& weight) const {
  std::vector<i64> extents(weight.begin(), weight.end() - 2);
  const i64 along_n = rows > 0 ? ceil_div(weight[-2], rows) * row_elements : 1;
  const i64 along_k = columns > 0 ? ceil_div(weight[-1], columns) * column_elements : 1;
  if (axes == Axes::KFirst) extents.insert(extents.end(), {along_k, along_n});
  if (axes == Axes::Blocks) extents.insert(extents.end(), {along_n, 1, along_k, 1});
  if (axes == Axes::NFirst && rows > 0) extents.push_back(along_n);
  if (axes == Axes::NFirst && columns > 0) extents.push_back(along_k);
  extents.insert(extents.end(), last_axes.begin(), last_axes.end());
  return Dims(extents);
}

std::optional<int> DeclaredTensor::output_axis() const {
  if (rows == 0) return std::nullopt;
  return axes == Axes::KFirst ? 1 : 0;
}

std::optional<int> DeclaredTensor::input_axis() const {
  if (columns == 0) return std::nullopt;
  if (axes == Axes::Blocks) return 2;
  return axes == Axes::NFirst && rows > 0 ? 1 : 0;
}

bool Importer::allows(const Scheme& scheme) const {
  return std::ranges::count(schemes_, scheme) > 0;
}

void Importer::allow(const Scheme& scheme) {
  if (!allows(scheme)) schemes_.push_back(scheme);
}

void Importer::recognize(Describer& describer) const {
  if (describer.codes.dtype == DType::Float8E4M3) return describer.take_fp8("scale");
  describer.take_unquantized();
}

Codes Importer::convert(const StoredMatrix& matrix, const Array& codes) const {
  const StoredWeight& weight = *matrix.weight;
  Codes converted = {matrix.as_rows(codes)};
  if (weight.scales != nullptr) converted.scales = matrix.scales();
  if (weight.global_scale != nullptr) converted.global_scale = matrix.per_row(*weight.global_scale);
  return converted;
}

}  // namespace turnout::checkpoint
