// Ways to make a weight that only the library itself needs.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "weight/sources.hpp"

namespace turnout::detail {

// A weight is made of parts on one device, each a matrix [n,K] or a stack [e,n,K], with any strides
// and alignment. Their rows, one part after another, are the rows of `shape`, [N,K] or [E,N,K]:
// gate 0, up 0, gate 1, up 1 and so on. Errors are InvalidArgument or InvalidType, and start with
// the name of the part at fault.

struct CodedPart {
  std::string name;
  std::string scales_name;
  CodesView codes;
};

struct DensePart {
  std::string name;
  Tensor values;
};

/// `Weight::from_codes` of each part, joined, for a quantized format.
[[nodiscard]] Weight pack_parts(Format format, const Dims& shape, std::span<const CodedPart> parts,
                                Stream stream = nullptr);

/// The layout that `quantize` gives, after its checks of the options.
[[nodiscard]] quant::Layout quantized_layout(std::string_view name, Format format,
                                             const QuantizeOptions& options, const Dims& shape);

/// `quantize` of each part, joined.
[[nodiscard]] Weight quantize_parts(Format format, const QuantizeOptions& options,
                                    const Dims& shape, std::span<const DensePart> parts,
                                    Scaling scaling, Stream stream = nullptr);

/// The stack of `expert(index)`, for at least one matrix of one shape, of which it holds a few at
/// a time. It may call `expert` from several threads. Empty if their scales turn out to be stored
/// in different ways.
[[nodiscard]] std::optional<Weight> stack_alike(i64 count, Device device,
                                                const std::function<Weight(i64)>& expert);

/// [N,K] as [1,N,K], in the same memory.
[[nodiscard]] Weight as_stack(const Weight& matrix);

/// [E,2I,H], or one matrix of it, as the [E,2P,H] that the back ends take, on the same device: each
/// half is padded with zero rows to whole panels. If I needs no padding, the result shares the
/// weight's memory.
[[nodiscard]] Weight pad_halves(const Weight& gate_up);
/// Its inverse.
[[nodiscard]] Weight unpad_halves(const Weight& padded, i64 intermediate);

}  // namespace turnout::detail
