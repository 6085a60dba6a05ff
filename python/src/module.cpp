#include <nanobind/nanobind.h>

#include "allocation.hpp"
#include "bindings.hpp"
#include "runtime/memory.hpp"

NB_MODULE(_core, module) {
  using namespace turnout::python;
  // A daemon thread or a traceback may still hold an object at exit, which is not a leak.
  nanobind::set_leak_warnings(false);
  turnout::cuda::on_out_of_memory(release_caches);
  bind_errors(module);
  bind_view(module);
  bind_weight_layout(module);
  bind_weight(module);
  bind_operators(module);
  bind_embedding(module);
  bind_moe(module);
  bind_checkpoint(module);
  bind_checkpoint_importer(module);
  bind_checkpoint_tools(module);
  bind_comm(module);
  bind_parallel(module);
  bind_dispatcher(module);
  bind_buffers(module);
  bind_frameworks(module);
  bind_model_writer(module);
  bind_system(module);
  bind_timing(module);
}
