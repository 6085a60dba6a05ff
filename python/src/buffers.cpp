// Weights and layers as the buffers of a PyTorch module, and as views of those.
#include "moe/buffers.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "bindings.hpp"
#include "importer.hpp"
#include "view.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

using BuffersArg = Arg<"collections.abc.Sequence[_Tensor]">;
using ReturnsBuffers = Returns<"tuple[list[StridedView], str]">;

constexpr Name kPackedBuffer{"turnout.torch", "a packed buffer"};

ReturnsBuffers as_views(const detail::Buffers& buffers) {
  nb::list views;
  for (const Array& array : buffers.memory) views.append(view_of(array));
  return nb::make_tuple(views, buffers.descriptor);
}

template <class Packed>
ReturnsBuffers buffers_of(const Packed& packed) {
  return as_views(detail::buffers_of(packed));
}

template <class Part>
ReturnsBuffers copies_in(const Part& part) {
  return as_views(detail::copies_in(part));
}

std::vector<Array> memory_of(const nb::tuple& tensors, const std::shared_ptr<const void>& owner) {
  std::vector<Array> memory;
  memory.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    const Library library = library_of(tensor, kPackedBuffer);
    if (library.kind != Library::Kind::PyTorch)
      raise(PyExc_TypeError, kPackedBuffer, " is a ", name_of_type(tensor), ", not a torch.Tensor");
    const Imported imported = import_tensor(tensor, library, Use::Packed, nullptr, kPackedBuffer);
    memory.emplace_back(to_tensor(imported.description, kPackedBuffer), owner);
  }
  return memory;
}

/// Two formats or shapes may pack to the same size, so a module labels its buffers with its
/// descriptor.
void check_labels(const nb::tuple& tensors, const nb::str& descriptor) {
  static const nb::handle attribute = PyUnicode_InternFromString("turnout_descriptor");
  for (const nb::handle tensor : tensors) {
    const nb::object label = nb::getattr(tensor, attribute, descriptor);
    if (label.is(descriptor) || label.equal(descriptor)) continue;
    raise(PyExc_ValueError, kPackedBuffer,
          " is that of a module with another shape, format or routing; use load_state_dict");
  }
}

/// The result and its parts keep the tensors alive, but do not follow them to other memory.
template <auto kMake>
auto over_buffers(BuffersArg buffers, const nb::str& descriptor) {
  const nb::tuple tensors(buffers);
  auto packed = kMake(memory_of(tensors, share(tensors)), nb::cast<std::string_view>(descriptor));
  check_labels(tensors, descriptor);
  return packed;
}

bool same_place(const Tensor& a, const Tensor& b) {
  return a.data() == b.data() && a.device() == b.device() && a.dtype() == b.dtype() &&
         a.shape() == b.shape() && a.strides() == b.strides();
}

/// The same for one call. Making a view takes as long as the rest of a call, and buffers seldom
/// move, so views are remembered. They own no memory: only the Python object holds `buffers`.
template <auto kMake>
auto for_call(BuffersArg buffers, const nb::str& descriptor) {
  using Packed = decltype(kMake({}, {}));
  struct Known {
    std::vector<Array> memory;
    std::string descriptor;
    Packed packed;
  };
  // Offloading leaves a view behind with each move.
  constexpr std::size_t kMostKnown = 4096;
  static auto* const known = new std::unordered_map<const void*, Known>;  // Guarded by the GIL.

  const nb::tuple tensors(buffers);
  const auto text = nb::cast<std::string_view>(descriptor);
  std::vector<Array> memory = memory_of(tensors, nullptr);
  const void* const key = memory.empty() ? nullptr : memory.back().data();
  auto found = known->find(key);
  if (found == known->end() || found->second.descriptor != text ||
      !std::ranges::equal(found->second.memory, memory, same_place)) {
    Packed made = kMake(memory, text);
    if (known->size() == kMostKnown) known->clear();
    found = known->insert_or_assign(key, Known{std::move(memory), std::string(text), made}).first;
  }
  Packed packed = found->second.packed;
  check_labels(tensors, descriptor);
  return packed;
}

template <auto kMake>
void bind_views(nb::module_& module, const char* over, const char* call) {
  module.def(over, over_buffers<kMake>, "buffers"_a, "descriptor"_a);
  module.def(call, for_call<kMake>, "buffers"_a, "descriptor"_a, nb::keep_alive<0, 1>());
}

}  // namespace

void bind_buffers(nb::module_& module) {
  module.def("buffers_of", buffers_of<Weight>, "packed"_a);
  module.def("buffers_of", buffers_of<MoE>, "packed"_a);
  module.def("buffers_of", buffers_of<Experts>, "packed"_a);
  module.def("copies_in", copies_in<Router>, "part"_a);
  module.def("copies_in", copies_in<Experts>, "part"_a);
  bind_views<detail::weight_over>(module, "weight_over", "weight_for_call");
  bind_views<detail::layer_over>(module, "layer_over", "layer_for_call");
  bind_views<detail::experts_over>(module, "experts_over", "experts_for_call");
}

}  // namespace turnout::python
