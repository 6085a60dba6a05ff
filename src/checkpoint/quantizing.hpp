// How an unquantized checkpoint's matrices are scaled, alike at load and in `turnout quantize`.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "checkpoint/importers/stored_matrix.hpp"
#include "checkpoint/json.hpp"
#include "checkpoint/weight_finder.hpp"
#include "weight/sources.hpp"

namespace turnout::checkpoint {

/// The 16-bit type that the config says the model runs in, whatever its tensors' types.
[[nodiscard]] std::optional<DType> declared_dtype(const Json& config);

/// The other weights that engines fuse with this one: k and v for q, or up for gate.
[[nodiscard]] std::vector<StoredWeight> fused_with(const WeightFinder& finder,
                                                   const StoredWeight& weight);

/// What is quantized: the stored values, or those that stored codes stand for.
[[nodiscard]] Array dense_values(const StoredMatrix& matrix);

/// Those rows as they are stored, on the CPU.
[[nodiscard]] Weight packed_rows(const StoredMatrix& matrix);

[[nodiscard]] quant::ScaleType scale_type_of(const StoredWeight& weight, Format format);

/// For `Scaling`. Empty unless there is a search that they would guide.
[[nodiscard]] std::vector<float> input_sizes_of(const StoredWeight& weight, Format format,
                                                const QuantizeOptions& options);

/// For matrices that make one matrix. They share any global scale with each other and with
/// those in their `fused_with`, as vLLM keeps only one.
[[nodiscard]] detail::Scaling scaling_of(std::span<const StoredMatrix> matrices, Format format);

}  // namespace turnout::checkpoint
