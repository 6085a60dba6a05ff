#include "turnout/checkpoint.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "arguments.hpp"
#include "bindings.hpp"
#include "checkpoint/checkpoint_data.hpp"
#include "checkpoint/language_model.hpp"
#include "checkpoint/layer_parts.hpp"
#include "gil.hpp"
#include "load_options.hpp"
#include "parallel.hpp"
#include "ranks.hpp"
#include "view.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

void open_checkpoint(Checkpoint* self, const std::filesystem::path& path) {
  const auto folder =
      nb::cast<std::filesystem::path>(nb::module_::import_("os.path").attr("expanduser")(path));
  without_gil([&] { new (self) Checkpoint(folder); });
}

std::optional<std::string> name_in_language_model(const Checkpoint& source,
                                                  std::string_view stored) {
  const auto& data = detail::CheckpointData::of(source);
  return checkpoint::LanguageModel(data.config, data.store).name_of(stored);
}

ReturnsDict config(const Checkpoint& checkpoint) {
  const std::string& text = checkpoint.config();
  return nb::module_::import_("json").attr("loads")(nb::bytes(text.data(), text.size()));
}

View tensor(const Checkpoint& checkpoint, std::string_view name) {
  return view_of(without_gil([&] { return checkpoint.tensor(name); }));
}

Weight weight(const Checkpoint& checkpoint, std::string_view name, DeviceArg device,
              std::optional<std::string_view> quantize, std::optional<int> group_size,
              std::string_view rounding) {
  const LoadOptions options = load_options(parse_device(device), quantize, group_size, rounding);
  return interruptibly([&] { return checkpoint.weight(name, options); });
}

nb::object moe(nb::handle self, int layer, DeviceArg device,
               std::optional<std::string_view> quantize, std::optional<int> group_size,
               std::string_view rounding, Arg<"Communicator"> comm, std::int64_t max_tokens,
               const Placement& placement, DTypeArg dtype) {
  const auto& checkpoint = instance<Checkpoint>(self, {"Checkpoint.moe", "self"}, "Checkpoint");
  LoadOptions options = load_options(device.is_none() ? Device::cpu() : parse_device(device),
                                     quantize, group_size, rounding);
  constexpr Name kDType = {"Checkpoint.moe", "dtype"};
  options.half_activations = !dtype.is_none() && parse_dtype(dtype, kDType) != DType::Float32;
  if (comm.is_none()) {
    if (placement) raise(PyExc_ValueError, "Checkpoint.moe: placement needs comm");
    return nb::cast(interruptibly([&] { return checkpoint.moe(layer, options); }));
  }
  // A process group cannot exist unless PyTorch has been imported.
  if (!nb::isinstance<Rank>(comm) &&
      nb::module_::import_("sys").attr("modules").attr("__contains__")("torch").is(
          nb::bool_(true))) {
    nb::dict more;
    more["quantize"] = quantize;
    more["group_size"] = group_size;
    more["rounding"] = rounding;
    return nb::module_::import_("turnout.integrations.torch._group")
        .attr("GroupMoE")(self, layer, comm, device, max_tokens, placement, more);
  }
  comm::Communicator& communicator = communicator_of(comm, {"Checkpoint.moe", "comm"});
  if (!device.is_none() && options.device != communicator.device() &&
      !(communicator.device().is_cuda() && nb::str(device).equal(nb::str("cuda")))) {
    raise(PyExc_ValueError, "Checkpoint.moe: device is ", to_string(options.device),
          ", but the communicator is on ", to_string(communicator.device()));
  }
  const ParallelOptions parallel = parallel_options(
      max_tokens, placement, dtype.is_none() ? nb::str("bfloat16") : dtype, kDType);
  return nb::cast(HeldLayer{interruptibly([&] {
                              return dropped_without_gil(
                                  checkpoint.moe(layer, communicator, parallel, options));
                            }),
                            nb::borrow(comm)});
}

Returns<"tuple[Router, Experts, MoE | None, int]"> share_of(
    const Checkpoint& checkpoint, int layer, int rank, int size, const Placement& placement,
    DeviceArg device, std::optional<std::string_view> quantize, std::optional<int> group_size,
    std::string_view rounding) {
  const LoadOptions options = load_options(parse_device(device), quantize, group_size, rounding);
  const ops::Share share = interruptibly([&] {
    return checkpoint::layer_share(checkpoint, layer, rank, size,
                                   placement.value_or(std::vector<int>()), options);
  });
  return nb::make_tuple(share.router(), share.experts(), share.shared, share.fingerprint);
}

constexpr const char* kCheckpointDoc =
    R"(A Hugging Face model folder: config.json and safetensors files.

It reads only the tensors that you ask for, and what it returns no longer depends on the files.
A missing, damaged or unsupported file raises CheckpointError.

    checkpoint = turnout.Checkpoint("Qwen3-30B-A3B-NVFP4")
    layer = checkpoint.moe(checkpoint.moe_layers[0], device="cuda")
    y = layer(x)   # x and y are [tokens, hidden_size])";

constexpr const char* kCheckpointTensorDoc =
    R"(A copy of one tensor on the CPU, with its stored dtype and shape.

The result is a StridedView. No scale is applied: `weight` loads a quantized matrix.

    norm = torch.from_dlpack(checkpoint.tensor("model.norm.weight")))";

constexpr const char* kCheckpointWeightDoc =
    R"(Loads one module's weight with its scales, as a Weight [N outputs, K inputs].

It works for any family. Stacked experts give [E, N, K], gate rows first. `tensor` reads a bias.

name: the module, such as "model.layers.0.self_attn.q_proj".
device: "cpu", "cuda" or "cuda:N".
quantize: a format, such as "w8", for a weight that is stored unquantized. A weight that is stored
    in another quantized format raises ValueError.
group_size: the columns per scale for `quantize`, as in turnout.quantize.
rounding: "search" or "plain", for `quantize`, as in turnout.quantize.

    y = turnout.linear(x, checkpoint.weight("model.layers.0.self_attn.q_proj")))";

constexpr const char* kCheckpointMoEDoc =
    R"(Loads one MoE layer: its router, its experts and any shared expert.

The result is an MoE, which maps x [..., hidden_size] to the same shape.

layer: one of `moe_layers`.
device: "cpu" (the default), "cuda" or "cuda:N".
quantize, group_size, rounding: as in `weight`, for the experts.
comm: a Communicator or a torch.distributed process group, for expert parallelism. Every rank must
    then make the call, and gets a layer that holds only its own experts. `max_tokens` is the most
    tokens that a rank passes in a call, and `placement` lists each expert's rank.
dtype: the activations' type, which across ranks is by default bfloat16. If it has 16 bits, weights
    stored as float32 round to bfloat16, as they always do on a GPU.

    y = checkpoint.moe(0, device="cuda")(x))";

}  // namespace

void bind_checkpoint(nb::module_& module) {
  const auto device = "device"_a = "cpu";
  const auto quantize = "quantize"_a = nb::none();
  const auto group_size = "group_size"_a = nb::none();
  const auto rounding = "rounding"_a = "search";
  nb::class_<Checkpoint>(module, "Checkpoint", nb::is_final(), kCheckpointDoc)
      .def("__init__", open_checkpoint, "path"_a,
           "Opens the folder at `path`, which may start with ~. No tensor is read yet.")
      .def_prop_ro("config", config, "The contents of config.json, as a new dict.")
      .def_prop_ro("moe_layers", &Checkpoint::moe_layers,
                   "The indices of the decoder layers that are MoE layers, which `moe` takes.\n\n"
                   "Raises CheckpointError if the model's family is not supported.")
      .def("tensor_names", &Checkpoint::tensor_names,
           "The names of all the stored tensors, as a sorted list.")
      .def("tensor", tensor, "name"_a, kCheckpointTensorDoc)
      .def("weight", weight, "name"_a, nb::kw_only(), device, quantize, group_size, rounding,
           kCheckpointWeightDoc)
      .def("moe", moe, "layer"_a, nb::kw_only(), "device"_a = nb::none(), quantize, group_size,
           rounding, "comm"_a = nb::none(), "max_tokens"_a = ParallelOptions().max_tokens,
           "placement"_a = nb::none(), "dtype"_a = nb::none(), kCheckpointMoEDoc);
  module.def("name_in_language_model", name_in_language_model, "checkpoint"_a, "stored"_a);
  module.def("layer_share", share_of, "checkpoint"_a, "layer"_a, "rank"_a, "size"_a,
             "placement"_a.none(), nb::kw_only(), device, quantize, group_size, rounding);
}

}  // namespace turnout::python
