#include "operands.hpp"

#include <algorithm>
#include <utility>

#include "arguments.hpp"
#include "pytorch.hpp"
#include "runtime/stream.hpp"
#include "view.hpp"

namespace turnout::python {
namespace {

Library origin_of(nb::handle tensor, Library library, Name name) {
  return library.kind == Library::Kind::View ? as_view(tensor, name).origin : library;
}

}  // namespace

Operands::Operands(Name first_name, nb::handle first, Use use, nb::handle stream)
    : Operands(first_name, first, use, parse_stream(stream, {first_name.operation, "stream"})) {}

Operands::Operands(Name first_name, nb::handle first, Use use, std::optional<Stream> stream)
    : operation_(first_name.operation),
      library_(library_of(first, first_name)),
      first_(keep(import_tensor(first, library_, use, stream.value_or(nullptr), first_name),
                  first_name)),
      origin_(origin_of(first, library_, first_name)),
      orders_others_(!stream && first_.device().is_cuda()) {
  if (use == Use::Write && library_.kind == Library::Kind::PyTorch)
    written_.push_back(nb::borrow(first));
  if (!first_.device().is_cuda()) return;
  Stream current = current_stream(origin_, first_.device(), first_name);
  stream_ = stream.value_or(current);
  on_current_stream_ = stream_ == current;
  has_unknown_stream_ = orders_others_ && origin_.kind == Library::Kind::Other;
}

Tensor Operands::add(std::string_view argument, nb::handle tensor, Use use) {
  const Name full_name = name(argument);
  const Library library = library_of(tensor, full_name);
  const Tensor result = keep(import_tensor(tensor, library, use, stream_, full_name), full_name);
  if (use == Use::Write && library.kind == Library::Kind::PyTorch)
    written_.push_back(nb::borrow(tensor));
  if (orders_others_ && result.device() == first_.device())
    follow(origin_of(tensor, library, full_name), full_name);
  return result;
}

void Operands::follow(Library library, Name name) {
  const Device device = first_.device();
  if (library == origin_) return;
  // The host cannot wait for a captured stream.
  if (cuda::is_capturing(device.index, stream_)) return;
  has_unknown_stream_ |= library.kind == Library::Kind::Other;
  Stream theirs = current_stream(library, device, name);
  if (theirs == stream_ || std::ranges::count(other_streams_, theirs) > 0) return;
  cuda::order_after(device.index, stream_, theirs);
  other_streams_.push_back(theirs);
}

void Operands::mark_written() const {
  for (const nb::object& tensor : written_) pytorch::mark_written(tensor);
}

void Operands::hand_back() const {
  for (Stream theirs : other_streams_) cuda::order_after(first_.device().index, theirs, stream_);
  if (has_unknown_stream_) synchronize(first_.device(), stream_);
}

std::optional<Tensor> Operands::add_optional(std::string_view argument, nb::handle tensor,
                                             Use use) {
  if (tensor.is_none()) return std::nullopt;
  return add(argument, tensor, use);
}

Tensor Operands::keep(Imported imported, Name name) {
  if (imported.keeper.is_valid()) keepers_.push_back(std::move(imported.keeper));
  return to_tensor(imported.description, name);
}

}  // namespace turnout::python
