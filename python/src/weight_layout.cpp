#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <optional>
#include <string_view>

#include "arguments.hpp"
#include "bindings.hpp"
#include "codes.hpp"
#include "format_name.hpp"
#include "gil.hpp"
#include "view.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

constexpr const char* kLayoutDoc =
    R"(How a weight of some format and shape is packed, for those who own its memory.

That memory is `nbytes` of uint8, aligned to 256 bytes on a GPU and 64 on the CPU, as PyTorch's is.
Zero bytes are a weight of zeros. What the bytes mean may change with any release, so they are not
for files.

`format`, `group_size`, `zero_points` and `bits` are as for `turnout.quantize`. `scale_dtype` is the
type of the group scales of "w4", "w8" and "affine", and of the last one's biases: by default
bfloat16, or float16 for "w8". `blocks=False` gives "fp8"
a scale for each row and 128 columns, where by default 128 rows share one. `reordered=True` gives
each matrix a `column_order`, as in `Weight.from_codes`.

>>> import torch, turnout as tn
>>> layout = tn.WeightLayout("w8", (4, 64, 128))
>>> memory = torch.zeros(layout.nbytes, dtype=torch.uint8)
>>> codes, scales = torch.ones(64, 128, dtype=torch.int8), torch.ones(64, 4)
>>> layout.pack(memory, codes, scales, expert=2)
>>> layout.view(memory)
Weight(shape=[4, 64, 128], format=w8, device=cpu))";

constexpr const char* kPackDoc =
    R"(Writes some of a weight's rows into `memory`, and leaves the others alone.

`codes` and the rest are as for `Weight.from_codes`, or `codes` is a Weight. They hold rows
[n, K], or the same rows of several experts [e, n, K], which start at `expert` and `row`. It runs
on the memory's device, and has finished on return. If it raises, it has written nothing.
Rows that join others in a reordered matrix must have their `column_order`.)";

constexpr const char* kViewDoc = R"(`memory` as a Weight, which keeps it alive and copies nothing.

A call with that weight sees whatever earlier work on the call's stream wrote to `memory`.)";

void construct(WeightLayout* self, std::string_view format, IntsArg shape,
               std::optional<int> group_size, bool zero_points, DTypeArg scale_dtype, bool blocks,
               std::optional<int> bits, bool reordered) {
  const NamedFormat named = parse_format_name(format, bits);
  LayoutOptions options = {
      group_size.value_or(0), zero_points, std::nullopt, blocks, named.bits, reordered};
  if (!scale_dtype.is_none()) {
    options.scale_dtype = parse_dtype(scale_dtype, {"WeightLayout", "scale_dtype"});
  }
  new (self) WeightLayout(named.format, to_dims(shape, {"WeightLayout", "shape"}), options);
}

void pack(const WeightLayout& layout, TensorArg memory, TensorArg codes, TensorArg scales,
          Arg<"_Tensor | float"> global_scale, TensorArg zero_points, TensorArg biases,
          std::optional<int> bits, TensorArg column_order, i64 expert, i64 row, StreamArg stream) {
  Operands operands({"WeightLayout.pack", "memory"}, memory, Use::Write, stream);
  const auto write = [&](const auto& rows) {
    operands.mark_written();
    // Ctrl-C must not leave it half written.
    without_gil([&] { layout.pack(operands.first(), rows, {expert, row}, operands.stream()); });
  };
  if (!nb::isinstance<Weight>(codes)) {
    const Tensor first = operands.add("codes", codes, Use::Encode);
    return write(ImportedCodes(operands, first, scales, global_scale, zero_points, biases,
                               bits.value_or(0), column_order)
                     .view);
  }
  if (!scales.is_none() || !global_scale.is_none() || !zero_points.is_none() || !biases.is_none() ||
      bits || !column_order.is_none()) {
    raise(PyExc_TypeError, operands.name("codes"), " is a Weight, which has its own scales");
  }
  write(instance<Weight>(codes, operands.name("codes"), "Weight"));
}

Weight view_memory(const WeightLayout& layout, TensorArg memory) {
  const Array kept = kept_memory(memory, {"WeightLayout.view", "memory"});
  return without_gil([&] { return layout.view(kept); });
}

std::optional<int> group_size_of(const WeightLayout& layout) {
  const int size = layout.options().group_size;
  return size == 0 ? std::nullopt : std::optional(size);
}

std::optional<std::string_view> scale_dtype(const WeightLayout& layout) {
  const std::optional<DType> dtype = layout.options().scale_dtype;
  return dtype ? std::optional(to_string(*dtype)) : std::nullopt;
}

/// The constructor's arguments, in order. The width is part of the format's name.
Returns<"tuple[object, ...]"> state_of(const WeightLayout& layout) {
  const int bits = layout.options().bits;
  return nb::make_tuple(turnout::concat(layout.format(), bits == 0 ? "" : std::to_string(bits)),
                        to_tuple(layout.shape()), group_size_of(layout),
                        layout.options().zero_points, scale_dtype(layout), layout.options().blocks,
                        layout.options().reordered);
}

void set_state(WeightLayout& self, const nb::typed<nb::tuple, nb::object, nb::ellipsis>& state) {
  construct(&self, nb::cast<std::string_view>(state[0]), IntsArg(state[1]),
            nb::cast<std::optional<int>>(state[2]), nb::cast<bool>(state[3]), DTypeArg(state[4]),
            nb::cast<bool>(state[5]), std::nullopt, nb::cast<bool>(state[6]));
}

Returns<"str"> layout_repr(const WeightLayout& layout) {
  return nb::str(
             "WeightLayout({!r}, {}, group_size={}, zero_points={}, scale_dtype={!r}, blocks={}, "
             "reordered={})")
      .attr("format")(*state_of(layout));
}

}  // namespace

void bind_weight_layout(nb::module_& module) {
  using Layout = const WeightLayout&;
  nb::class_<WeightLayout>(module, "WeightLayout", nb::is_final(), kLayoutDoc)
      .def("__init__", construct, "format"_a, "shape"_a, nb::kw_only(), "group_size"_a = nb::none(),
           "zero_points"_a = false, "scale_dtype"_a = nb::none(), "blocks"_a = true,
           "bits"_a = nb::none(), "reordered"_a = false)
      .def_prop_ro(
          "format", [](Layout self) { return to_string(self.format()); },
          "Its name, such as \"nvfp4\".")
      .def_prop_ro(
          "shape", [](Layout self) -> ReturnsShape { return to_tuple(self.shape()); },
          "(N, K) or (E, N, K).")
      .def_prop_ro("group_size", group_size_of,
                   "Columns per scale, -1 for one scale per row, or None if it is not quantized.")
      .def_prop_ro("nbytes", &WeightLayout::nbytes, "The size of the packed weight.")
      .def("pack", pack, "memory"_a.none(), "codes"_a.none(), "scales"_a = nb::none(),
           nb::kw_only(), "global_scale"_a = nb::none(), "zero_points"_a = nb::none(),
           "biases"_a = nb::none(), "bits"_a = nb::none(), "column_order"_a = nb::none(),
           "expert"_a = 0, "row"_a = 0, "stream"_a = nb::none(), kPackDoc)
      .def("view", view_memory, "memory"_a.none(), kViewDoc)
      .def("slice", &WeightLayout::slice, "axis"_a, "start"_a, "stop"_a,
           "The layout of `Weight.slice` with the same arguments.")
      .def(
          "__eq__", [](Layout self, Layout other) { return self == other; }, nb::is_operator())
      .def("__hash__", [](Layout self) { return nb::hash(state_of(self)); })
      .def("__getstate__", state_of)
      .def("__setstate__", set_state)
      .def("__repr__", layout_repr);
}

}  // namespace turnout::python
