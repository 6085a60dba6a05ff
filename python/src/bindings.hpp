// Each function adds one part of turnout._core.
#pragma once

#include <nanobind/nanobind.h>

#include "types.hpp"

namespace turnout::python {

void bind_errors(nanobind::module_& module);
void bind_view(nanobind::module_& module);
void bind_weight(nanobind::module_& module);
void bind_weight_layout(nanobind::module_& module);
void bind_operators(nanobind::module_& module);
void bind_embedding(nanobind::module_& module);
void bind_moe(nanobind::module_& module);
void bind_checkpoint(nanobind::module_& module);
void bind_checkpoint_importer(nanobind::module_& module);
void bind_checkpoint_tools(nanobind::module_& module);
void bind_comm(nanobind::module_& module);
void bind_parallel(nanobind::module_& module);
void bind_dispatcher(nanobind::module_& module);
void bind_buffers(nanobind::module_& module);
void bind_frameworks(nanobind::module_& module);
void bind_model_writer(nanobind::module_& module);
void bind_system(nanobind::module_& module);
void bind_timing(nanobind::module_& module);

}  // namespace turnout::python
