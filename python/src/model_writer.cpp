// What `save_pretrained` writes with.
#include "checkpoint/write/model_writer.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "gil.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;
using checkpoint::ModelWriter;

void add_plain_tensor(ModelWriter& writer, const std::string& name, const std::string& dtype,
                      const std::vector<i64>& shape, i64 bytes,
                      const nb::typed<nb::callable, nb::object()>& read) {
  writer.add_tensor(
      {name, dtype, Dims(std::span(shape)), bytes},
      [read, bytes](const checkpoint::TensorSink& sink) {
        const nb::gil_scoped_acquire acquire;
        const auto values =
            nb::cast<nb::ndarray<const u8, nb::ndim<1>, nb::c_contig, nb::device::cpu>>(read());
        if (std::cmp_not_equal(values.size(), bytes))
          throw nb::value_error("a tensor changed its size while the model was being written");
        sink.write(0, bytes, values.data());
      });
}

std::string write_model(ModelWriter& writer, const checkpoint::Path& out,
                        const std::map<std::string, std::string>& files, i64 shard_bytes) {
  return writer.write(out, files, shard_bytes, [](i64 /*done*/, i64 /*total*/) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
}

}  // namespace

void bind_model_writer(nb::module_& module) {
  nb::class_<ModelWriter>(
      module, "ModelWriter", nb::is_final(),
      "Writes a model that is in memory in a public layout that holds it exactly.")
      .def(nb::init<std::string>(), "config"_a)
      .def("add_tensor", add_plain_tensor, "name"_a, "dtype"_a, "shape"_a, "nbytes"_a, "read"_a,
           "dtype is as safetensors spells it. read() gives the bytes, as uint8 on the CPU.")
      .def("add_matrix", &ModelWriter::add_matrix, "module"_a, "weight"_a)
      .def("add_experts", &ModelWriter::add_experts, "module"_a, "experts"_a)
      .def("add_layer", &ModelWriter::add_layer, "decoder_layer"_a, "layer"_a)
      .def("write", write_model, "out"_a, "files"_a, "shard_bytes"_a,
           "Returns why transformers alone will refuse the folder, or nothing.");
}

}  // namespace turnout::python
