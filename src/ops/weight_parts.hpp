// Ways to make a weight that only the library itself needs.
#pragma once

#include <span>
#include <string>

#include "turnout/tensor.hpp"
#include "turnout/weight.hpp"

namespace turnout::detail {

// A weight is made of parts in CPU memory, each a matrix [n,K] or a stack [e,n,K], with any strides
// and alignment. Their rows, one part after another, are the rows of `shape`, [N,K] or [E,N,K]:
// gate 0, up 0, gate 1, up 1 and so on. They are packed straight into the result, which is on the
// CPU, so views of a mapped file need no other copy. Errors are InvalidArgument or InvalidType, and
// start with the name of the part at fault.

struct CodedPart {
  std::string name;
  /// As `Weight::from_codes` takes them, except that W8 codes may also be uint8, stored plus 128.
  CodesView codes;
};

struct DensePart {
  std::string name;
  /// Each matrix gets its own NVFP4 global scale.
  Tensor values;
};

/// `Weight::from_codes` of each part, joined.
[[nodiscard]] Weight pack_parts(Format format, const Dims& shape, std::span<const CodedPart> parts);

/// `quantize` of each part, joined.
[[nodiscard]] Weight quantize_parts(Format format, const QuantizeOptions& options,
                                    const Dims& shape, std::span<const DensePart> parts);

/// [E,2I,H] as the [E,2P,H] of `format::PackedLayer`, on the same device: each half is padded with
/// zero rows to whole panels. If I needs no padding, the result shares the weight's memory.
[[nodiscard]] Weight pad_halves(const Weight& gate_up);

}  // namespace turnout::detail
