// The arguments that describe a weight in its public form.
#pragma once

#include "operands.hpp"
#include "turnout/weight.hpp"

namespace turnout::python {

struct ImportedCodes {
  ImportedCodes(Operands& operands, const Tensor& codes, nb::handle scales, nb::handle global_scale,
                nb::handle zero_points, nb::handle biases, int bits, nb::handle column_order)
      : view{codes, operands.add_optional("scales", scales, Use::Encode)} {
    view.zero_points = operands.add_optional("zero_points", zero_points, Use::Encode);
    view.biases = operands.add_optional("biases", biases, Use::Encode);
    view.bits = bits;
    view.column_order = operands.add_optional("column_order", column_order, Use::Encode);
    if (PyFloat_Check(global_scale.ptr()) || PyLong_Check(global_scale.ptr())) {
      number = static_cast<float>(static_cast<double>(nb::float_(global_scale)));
      view.global_scale = Tensor(&number, DType::Float32, {});
    } else {
      view.global_scale = operands.add_optional("global_scale", global_scale, Use::Encode);
    }
  }
  ImportedCodes(const ImportedCodes&) = delete;
  ImportedCodes& operator=(const ImportedCodes&) = delete;

  CodesView view;
  float number = 0;  ///< Where a global scale that is a Python number lives.
};

}  // namespace turnout::python
