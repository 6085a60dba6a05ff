#include "operands.hpp"

#include <utility>

#include "arguments.hpp"
#include "dtypes.hpp"
#include "view.hpp"

namespace turnout::python {

Operands::Operands(Name first_name, nb::handle first, Use use, nb::handle stream)
    : Operands(first_name, first, use, parse_stream(stream, {first_name.operation, "stream"})) {}

Operands::Operands(Name first_name, nb::handle first, Use use, std::optional<Stream> stream)
    : operation_(first_name.operation),
      library_(library_of(first, first_name)),
      first_(keep(import_tensor(first, library_, use, stream.value_or(nullptr), first_name),
                  first_name)),
      origin_(library_.kind == Library::Kind::View ? as_view(first, first_name).origin
                                                   : library_.table) {
  if (!first_.device().is_cuda()) return;
  Stream current = current_stream(origin_, first_.device(), first_name);
  stream_ = stream.value_or(current);
  on_current_stream_ = stream_ == current;
}

Tensor Operands::add(std::string_view argument, nb::handle tensor, Use use) {
  const Name full_name = name(argument);
  return keep(import_tensor(tensor, library_of(tensor, full_name), use, stream_, full_name),
              full_name);
}

std::optional<Tensor> Operands::add_optional(std::string_view argument, nb::handle tensor,
                                             Use use) {
  if (tensor.is_none()) return std::nullopt;
  return add(argument, tensor, use);
}

Tensor Operands::keep(Imported imported, Name name) {
  if (imported.keeper.is_valid()) keepers_.push_back(std::move(imported.keeper));
  // PyTorch's FP4 pairs are 4-bit codes, byte for byte, and its E8M0 is MXFP4's scales.
  DLDataType& dtype = imported.description.dtype;
  if (same_dtype(dtype, kFloat4Pairs) || same_dtype(dtype, {kDLFloat8_e8m0fnu, 8, 1}))
    dtype = kBytes;
  return to_tensor(imported.description, name);
}

}  // namespace turnout::python
