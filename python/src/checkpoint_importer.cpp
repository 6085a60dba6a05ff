// The checkpoint importers, for integrations whose framework reads the files.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <span>

#include "arguments.hpp"
#include "bindings.hpp"
#include "checkpoint/importers/importer.hpp"
#include "checkpoint/importers/stored_matrix.hpp"
#include "dtypes.hpp"
#include "gil.hpp"
#include "view.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

struct BoundImporter {
  std::shared_ptr<const checkpoint::Importer> importer;
};

Tensor as_tensor(Description description, Name name) {
  description.dtype = codes_as_bytes(description.dtype);
  return to_tensor(description, name);
}

/// A framework's tensor, which is only ever viewed.
struct HeldTensor final : checkpoint::NamedTensor {
  HeldTensor(const std::string& full_name, const View& view)
      : values(as_tensor(view.description, {"Importer.codes", full_name}), view.owner) {
    name = full_name;
    dtype_name = python::dtype_name(view.description.dtype);
    dtype = values.dtype();
    shape = values.shape();
  }

  [[nodiscard]] Array read(std::optional<i64> index) const override {
    if (!index) return values;
    const auto inner = [](const Dims& dims) {
      return Dims(std::span(dims.begin() + 1, dims.end()));
    };
    return checkpoint::view_of(values, values.dtype(), inner(shape), inner(values.strides()),
                               *index * values.strides()[0]);
  }

  Array values;
};

struct HeldTensors final : checkpoint::NamedTensors {
  [[nodiscard]] bool contains(std::string_view name) const override { return held.contains(name); }
  [[nodiscard]] const HeldTensor& at(std::string_view name) const override {
    const auto found = held.find(name);
    if (found == held.end())
      fail(ErrorCode::Checkpoint, "tensor '", checkpoint::without_controls(name), "' is missing");
    return found->second;
  }

  std::map<std::string, HeldTensor, std::less<>> held;
};

void open_bound_importer(BoundImporter* self, Arg<"dict[str, typing.Any] | str | None"> config) {
  std::optional<checkpoint::Json> settings;
  if (!config.is_none()) {
    const nb::object text = nb::isinstance<nb::str>(config)
                                ? nb::borrow(config)
                                : nb::module_::import_("json").attr("dumps")(config);
    settings = checkpoint::Json::parse(nb::cast<std::string>(text), "quantization_config");
  }
  new (self) BoundImporter{checkpoint::open_importer(settings)};
}

checkpoint::Declaration declare(const BoundImporter& self, const std::string& module,
                                const std::string& module_class) {
  const nb::module_ regex = nb::module_::import_("re");
  const auto matches = [&](const std::string& pattern) {
    try {
      return !regex.attr("match")(pattern, module).is_none();
    } catch (const nb::python_error& error) {
      if (!error.matches(regex.attr("error"))) throw;
      checkpoint::reject("quantization_config", "the pattern '", pattern,
                         "' is invalid: ", nb::str(error.value()).c_str());
    }
  };
  return self.importer->declare({module, module_class, matches});
}

Returns<"dict[str, typing.Any] | None"> declared_scheme(const BoundImporter& self,
                                                        const std::string& module,
                                                        const std::string& module_class) {
  const checkpoint::Declaration declared = declare(self, module, module_class);
  if (!declared.format) return nb::none();
  nb::dict scheme;
  scheme["format"] = to_string(*declared.format);
  scheme["group_size"] = declared.group_size;
  scheme["zero_points"] = declared.zero_points;
  if (declared.bits != 0) scheme["bits"] = declared.bits;
  return scheme;
}

Dims weight_shape(nb::handle shape, Name name) {
  const Dims dims = to_dims(shape, name);
  const auto fits = [](i64 size) { return size > 0 && size <= std::numeric_limits<int>::max(); };
  if (dims.size() < 2 || dims.size() > 3 || !std::ranges::all_of(dims, fits))
    raise(PyExc_ValueError, name, " is ", to_string(dims), ", but must be [N, K] or [E, N, K]");
  return dims;
}

ReturnsDict declared_tensors(const BoundImporter& self, const std::string& module, IntsArg shape,
                             DTypeArg dtype, const std::string& module_class) {
  const Dims dims = weight_shape(shape, {"Importer.tensors", "shape"});
  const DType model_dtype = parse_dtype(dtype, {"Importer.tensors", "dtype"});
  const checkpoint::Declaration declared = declare(self, module, module_class);
  // FP8's last block may be short.
  if (declared.group_size > 0 && declared.format != Format::Fp8 &&
      dims[-1] % declared.group_size != 0) {
    raise(PyExc_ValueError, "Importer.tensors: '", checkpoint::without_controls(module), "' has ",
          dims[-1], " columns, which would split a scale group of ", declared.group_size);
  }
  nb::dict tensors;
  for (const checkpoint::DeclaredTensor& tensor : declared.tensors) {
    const int first = dims.size() - 2;
    const auto axis = [&](std::optional<int> dim) {
      return dim ? std::optional(first + *dim) : std::nullopt;
    };
    nb::dict entry;
    entry["dtype"] = dtype_name(to_dlpack(tensor.dtype.value_or(model_dtype)));
    entry["shape"] = to_tuple(tensor.shape_for(dims));
    entry["output_dim"] = axis(tensor.output_axis());
    entry["input_dim"] = axis(tensor.input_axis());
    entry["block"] = nb::make_tuple(tensor.rows, tensor.columns);
    entry["required"] = tensor.required && !checkpoint::is_for_activations(tensor.suffix) &&
                        tensor.suffix != "weight_shape";
    tensors[tensor.suffix.c_str()] = entry;
  }
  return tensors;
}

ReturnsDict imported_codes(const BoundImporter& self, const std::string& module,
                           const nb::typed<nb::dict, nb::str, TensorArg>& tensors, IntsArg shape,
                           const std::optional<std::vector<int>>& parts,
                           std::optional<i64> expert) {
  const Dims dims = weight_shape(shape, {"Importer.codes", "shape"});
  std::vector<i64> rows;
  if (parts) rows.assign(parts->begin(), parts->end());
  if (parts && (std::accumulate(rows.begin(), rows.end(), i64{0}) != dims[-2] ||
                std::ranges::min(rows) < 1)) {
    raise(PyExc_ValueError, "Importer.codes: parts is ", nb::str(nb::cast(rows)).c_str(),
          ", but must be positive and add up to the ", dims[-2], " rows");
  }
  if (dims.size() == 3 ? !expert || *expert < 0 || *expert >= dims[0] : expert.has_value()) {
    raise(PyExc_ValueError, "Importer.codes: expert is ", nb::str(nb::cast(expert)).c_str(),
          ", but must be an index for a stack and None for a matrix; the shape is ",
          to_string(dims));
  }
  HeldTensors source;
  Library origin = {Library::Kind::View};
  for (const auto [key, tensor] : tensors) {
    const std::string suffix = nb::str(key).c_str();
    const Name name = {"Importer.codes", suffix};
    const View view = import_view(tensor, name);
    const std::string full_name = module + (suffix.starts_with('_') ? "" : ".") + suffix;
    source.held.try_emplace(full_name, full_name, view);
    origin = view.origin;
    // Scalar scales are checked on the host, so their values must be ready.
    const Device device = view.description.device;
    const Stream stream = current_stream(origin, device, name);
    if (device.is_cuda()) without_gil([&] { synchronize(device, stream); });
  }
  Format format{};
  const Codes codes = without_gil([&] {
    checkpoint::StoredWeight weight =
        self.importer->describe({.tensors = source, .name = module, .shape = dims, .parts = rows});
    for (const auto& [name, tensor] : source.held) {
      if (weight.leaves_unused(tensor)) checkpoint::refuse_unless_harmless(tensor);
    }
    format = weight.format;
    return checkpoint::StoredMatrix(weight, expert).read();
  });
  nb::dict arguments;
  arguments["format"] = to_string(format);
  arguments["codes"] = view_of(codes.codes, origin);
  if (codes.scales) arguments["scales"] = view_of(*codes.scales, origin);
  if (codes.global_scale) arguments["global_scale"] = view_of(*codes.global_scale, origin);
  if (codes.zero_points) arguments["zero_points"] = view_of(*codes.zero_points, origin);
  if (codes.biases) arguments["biases"] = view_of(*codes.biases, origin);
  if (codes.bits != 0) arguments["bits"] = codes.bits;
  if (codes.column_order) arguments["column_order"] = view_of(*codes.column_order, origin);
  return arguments;
}

constexpr const char* kImporterDoc = R"(Turns a quantization tool's tensors into codes and scales.

`config` is a model's quantization_config or its hf_quant_config.json, as a dict or as JSON text,
or None for an unquantized model. What Turnout cannot apply raises CheckpointError.

    importer = Importer(config["quantization_config"])
    wanted = importer.tensors(name, (n, k))   # Allocate these, and load them.
    weight = Weight.from_codes(**importer.codes(name, loaded, (n, k))))";

constexpr const char* kSchemeDoc =
    R"(The format, group_size, zero_points and for "affine" bits that the
config gives a module, or None if it is not quantized.

`module` is the name in the checkpoint, so ask for q_proj and not for a merged qkv_proj.
`module_class` is the class that compressed-tensors may target it by.)";

constexpr const char* kTensorsDoc =
    R"(The tensors of a module whose weight, or slice of one, has the
shape [N, K] or [E, N, K], by suffix.

A suffix follows the module's name after a dot, unless it starts with an underscore. Each entry has:
  dtype, shape: for a parameter that holds the tensor. `dtype` is the checkpoint's 16-bit type.
  output_dim, input_dim: its axes along N and K. None means that a slice there keeps it whole.
  block: the weight's rows and columns for one step along those axes, or 0. At 3, 5 and 6 bits a
    step of packed codes is several words.
  required: False if a checkpoint may lack it, as it may input scales and GPTQ's g_idx. Give
    `codes` such a tensor only if it was loaded.)";

constexpr const char* kCodesDoc = R"(The keyword arguments of Weight.from_codes for one matrix.

`tensors` maps suffixes to tensors on one device, and `shape` is that of the weight or slice that
they hold. For a stack [E, N, K], `expert` picks the matrix. `parts` gives the rows of each matrix
that was merged along N; a scalar scale may then have a value for each.

The results are on the tensors' device. They are views, except for scalar scales that had to be
inverted or repeated, unpacked zero points, FP8 scales that were exponents and the codes of a
`qweight`, which are transposed. A bias is left to the caller, and any other tensor that would
change the result raises CheckpointError.

Under GPTQ's desc_act the columns are sorted by group, and "column_order" is on the CPU. Such a
weight cannot be a slice along K. Its layout must be `reordered`, as "g_idx" is then required.)";

}  // namespace

void bind_checkpoint_importer(nb::module_& module) {
  const auto module_class = "module_class"_a = "Linear";
  nb::class_<BoundImporter>(module, "Importer", nb::is_final(), kImporterDoc)
      .def("__init__", open_bound_importer, "config"_a.none())
      .def_prop_ro(
          "quant_method",
          [](const BoundImporter& self) { return self.importer->producer().quant_method; },
          "Such as \"modelopt\", or \"none\".")
      .def("scheme", declared_scheme, "module"_a, nb::kw_only(), module_class, kSchemeDoc)
      .def("tensors", declared_tensors, "module"_a, "shape"_a, nb::kw_only(),
           "dtype"_a = "bfloat16", module_class, kTensorsDoc)
      .def("codes", imported_codes, "module"_a, "tensors"_a, "shape"_a, nb::kw_only(),
           "parts"_a = nb::none(), "expert"_a = nb::none(), kCodesDoc);
}

}  // namespace turnout::python
