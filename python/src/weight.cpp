#include "turnout/weight.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <optional>
#include <string_view>
#include <vector>

#include "arguments.hpp"
#include "bindings.hpp"
#include "codes.hpp"
#include "format_name.hpp"
#include "gil.hpp"
#include "operands.hpp"
#include "quant/formats.hpp"
#include "view.hpp"
#include "weight/weight_data.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

constexpr const char* kWeightDoc =
    R"(A matrix [N, K], or a stack of experts [E, N, K], packed for the kernels.

`turnout.quantize`, `Weight.from_codes` and `Checkpoint` make one. It is immutable, unless it
views the caller's memory (see `WeightLayout`).

>>> import numpy as np, turnout as tn
>>> w = tn.quantize(np.ones((64, 128), np.float32), "nvfp4")
>>> w.shape, w.format
((64, 128), 'nvfp4'))";

constexpr const char* kQuantizeDoc =
    R"(Encodes a float matrix [N, K] or stack [E, N, K] on its own device.

`format` is "nvfp4", "mxfp4", "mxfp8", "fp8", "w8", "w4", "affine", or one of the unquantized
"bf16", "fp16" and "fp32". `group_size` is the columns that share a scale: 32 (the default), 64 or
128 for "w4", "w8" and "affine", or -1 for one scale a row in "w4", "w8" and "fp8". `bits` is the
width of the codes of "affine": 2, 3, 4 (the default), 5, 6 or 8. It may also end the name, as in
"affine3". `zero_points` gives each group of "w4" an offset, and of "affine" a zero point in place
of its bias.

`rounding` is "search", which tries several scales for each group and keeps the one with the least
squared error, or "plain", which takes it from the group's extremes, as compressed-tensors and
ModelOpt do. They differ for the groups of "nvfp4", of "w4" and of "affine" below 8 bits.

It has finished on return; `stream` is the one that wrote `dense`.)";

constexpr const char* kFromCodesDoc =
    R"(Packs codes and scales that are already quantized, on the codes' device.

A leading [E] on every tensor makes a stack.

format   codes                              scales
nvfp4    uint8 [N, K/2], low nibble first   E4M3 or its bytes [N, K/16]
mxfp4    uint8 [N, K/2], low nibble first   uint8 exponents [N, K/32]
mxfp8    E4M3 or its bytes [N, K]           uint8 exponents [N, K/32]
fp8      E4M3 or its bytes [N, K]           float [N or N/128, K/128], [N, 1], or a scalar
w8, w4   int8 [N, K]                        float [N, K/group] or [N, 1]
affine   uint8 [N, K], below 2**bits        float [N, K/group]
bf16...  the values [N, K]                  None

"w8" also takes uint8 codes plus 128, and "w4" uint8 [N, K/2] plus 8, low nibble first.
`global_scale` multiplies an "nvfp4" weight: a number, [E], [N] or [E, N]. `zero_points` are
subtracted from the codes of "w4": int8 from -8 to 7, in the shape of the scales.

"affine" is code * scale + bias. It needs `bits` (2, 3, 4, 5, 6 or 8), and float `biases` in the
shape of the scales, or uint8 `zero_points` in their place. It also takes int32 or uint32 codes
[N, K * bits / 32], packed lowest bits first, as MLX has them.

`column_order` is for "w4", "w8" and "affine" whose groups are not neighbouring columns, as under
GPTQ's desc_act: column k of the codes is column column_order[k] of the weight. It is a permutation,
as int32 or int64 [K] or [E, K]. Operators then put the activations in that order themselves.)";

constexpr const char* kSliceDoc =
    R"(A copy of [start, stop) along an axis: experts, rows or columns.

With `out`, it is packed into that memory, `self.layout.slice(axis, start, stop).nbytes` of
uint8, and views it. A slice that would split the values that share a scale raises ValueError,
which names the nearest that work.)";

Weight call_quantize(TensorArg dense, std::string_view format_name, std::optional<int> group_size,
                     bool zero_points, std::optional<int> bits, std::string_view rounding,
                     StreamArg stream) {
  const NamedFormat named = parse_format_name(format_name, bits);
  const QuantizeOptions options = {group_size.value_or(0), zero_points, named.bits,
                                   parse_rounding(rounding)};
  const Operands operands({"quantize", "dense"}, dense, Use::Encode, stream);
  return interruptibly(
      [&] { return quantize(operands.first(), named.format, options, operands.stream()); });
}

Weight from_codes(std::string_view format_name, TensorArg codes, TensorArg scales,
                  Arg<"_Tensor | float"> global_scale, TensorArg zero_points, TensorArg biases,
                  std::optional<int> bits, TensorArg column_order, StreamArg stream) {
  const NamedFormat named = parse_format_name(format_name, bits);
  Operands operands({"Weight.from_codes", "codes"}, codes, Use::Encode, stream);
  const ImportedCodes parts(operands, operands.first(), scales, global_scale, zero_points, biases,
                            named.bits, column_order);
  return interruptibly(
      [&] { return Weight::from_codes(named.format, parts.view, operands.stream()); });
}

Weight join(Weight (*how)(std::span<const Weight>), nb::handle sequence, Name name) {
  std::vector<Weight> parts;
  for (const nb::handle part : sequence) parts.push_back(instance<Weight>(part, name, "Weight"));
  return interruptibly([&] { return how(parts); });
}

Weight concat(Arg<"collections.abc.Sequence[Weight]"> parts) {
  return join(Weight::concat, parts, {"Weight.concat", "a part"});
}

Weight stack(Arg<"collections.abc.Sequence[Weight]"> experts) {
  return join(Weight::stack, experts, {"Weight.stack", "an expert"});
}

std::optional<int> group_size(const Weight& weight) {
  return weight.group_size() == 0 ? std::nullopt : std::optional(weight.group_size());
}

Weight weight_on(const Weight& weight, DeviceArg device) {
  const Device place = parse_device(device);
  return without_gil([&] { return weight.to(place); });
}

Weight slice(const Weight& weight, int axis, i64 start, i64 stop, TensorArg out, StreamArg stream) {
  if (out.is_none()) {
    Stream given = parse_stream(stream, {"Weight.slice", "stream"}).value_or(nullptr);
    return interruptibly([&] { return weight.slice(axis, start, stop, std::nullopt, given); });
  }
  constexpr Name kName = {"Weight.slice", "out"};
  const Operands operands(kName, out, Use::Write, stream);
  const Array memory = kept_memory(out, kName);
  operands.mark_written();
  return without_gil([&] { return weight.slice(axis, start, stop, memory, operands.stream()); });
}

Returns<"dict[str, typing.Any]"> to_codes(const Weight& weight) {
  const Codes parts = interruptibly([&] { return weight.to_codes(); });
  nb::dict result;
  result["codes"] = view_of(parts.codes);
  if (parts.scales) result["scales"] = view_of(*parts.scales);
  if (parts.global_scale) result["global_scale"] = view_of(*parts.global_scale);
  if (parts.zero_points) result["zero_points"] = view_of(*parts.zero_points);
  if (parts.biases) result["biases"] = view_of(*parts.biases);
  if (parts.bits != 0) result["bits"] = parts.bits;
  if (parts.column_order) result["column_order"] = view_of(*parts.column_order);
  return result;
}

View dequantize(const Weight& weight) {
  return view_of(interruptibly([&] { return weight.dequantize(); }));
}

nb::str weight_repr(const Weight& weight) {
  return nb::str("Weight(shape={}, format={}, device={})")
      .format(to_string(weight.shape()), to_string(weight.format()), to_string(weight.device()));
}

}  // namespace

void bind_weight(nb::module_& module) {
  nb::class_<Weight>(module, "Weight", nb::is_final(), nb::is_weak_referenceable(), kWeightDoc)
      .def_static("from_codes", from_codes, "format"_a, "codes"_a.none(), "scales"_a = nb::none(),
                  nb::kw_only(), "global_scale"_a = nb::none(), "zero_points"_a = nb::none(),
                  "biases"_a = nb::none(), "bits"_a = nb::none(), "column_order"_a = nb::none(),
                  "stream"_a = nb::none(), kFromCodesDoc)
      .def_static("concat", concat, "parts"_a,
                  "Joins weights of one format and K along N. Each keeps its global scale.")
      .def_static("stack", stack, "experts"_a,
                  "Joins matrices [N, K] into [E, N, K]. Each keeps its global scale.")
      .def_prop_ro(
          "shape", [](const Weight& weight) -> ReturnsShape { return to_tuple(weight.shape()); },
          "(N, K) or (E, N, K).")
      .def_prop_ro(
          "format", [](const Weight& weight) { return to_string(weight.format()); },
          "Its name, such as \"nvfp4\".")
      .def_prop_ro("group_size", group_size,
                   "Columns per scale, -1 for one scale per row, or None if it is not quantized.")
      .def_prop_ro(
          "bits",
          [](const Weight& weight) {
            return detail::WeightData::of(weight).layout.encoding.code_bits();
          },
          "The width of one code.")
      .def_prop_ro("layout", &Weight::layout, "The WeightLayout of its packed bytes.")
      .def_prop_ro("nbytes", &Weight::nbytes, "The size of its packed bytes.")
      .def_prop_ro(
          "device", [](const Weight& weight) { return to_string(weight.device()); },
          "\"cpu\" or \"cuda:N\".")
      .def("to", weight_on, "device"_a,
           "A copy on a device (\"cpu\", \"cuda\" or \"cuda:N\"), or itself if it is there.")
      .def("slice", slice, "axis"_a, "start"_a, "stop"_a, nb::kw_only(), "out"_a = nb::none(),
           "stream"_a = nb::none(), kSliceDoc)
      .def("to_codes", to_codes,
           "The keyword arguments of `from_codes`, as tensors on the CPU. Those of \"affine\" "
           "include `bits`.")
      .def("dequantize", dequantize, "The values as float32, on the weight's device.")
      .def("__repr__", weight_repr);
  nb::list formats;
  nb::list quantized;
  for (const quant::FormatInfo& info : quant::kFormats) {
    formats.append(info.name);
    if (info.is_quantized()) quantized.append(info.name);
    if (!info.has_widths()) continue;
    for (const int width : quant::unsigned_widths()) {
      formats.append(turnout::concat(info.name, width));
      quantized.append(turnout::concat(info.name, width));
    }
  }
  module.attr("formats") = nb::tuple(formats);
  module.attr("quantized_formats") = nb::tuple(quantized);
  module.def("quantize", call_quantize, "dense"_a.none(), "format"_a, nb::kw_only(),
             "group_size"_a = nb::none(), "zero_points"_a = false, "bits"_a = nb::none(),
             "rounding"_a = "search", "stream"_a = nb::none(), kQuantizeDoc);
}

}  // namespace turnout::python
