// What the parts of turnout.comm's binding share.
#pragma once

#include <initializer_list>
#include <memory>
#include <utility>

#include "bindings.hpp"
#include "errors.hpp"
#include "gil.hpp"
#include "turnout/comm.hpp"

namespace turnout::python {

/// Destroying these can wait for kernels that wait for another thread's rank, which needs the GIL.
template <class Owner>
[[nodiscard]] std::shared_ptr<Owner> dropped_without_gil(Owner owner) {
  return {new Owner(std::move(owner)), [](Owner* held) {
            if (Py_IsInitialized() != 0 && PyGILState_Check() != 0)
              return without_gil([&] { delete held; });
            delete held;
          }};
}

/// Python's Communicator.
struct Rank {
  std::shared_ptr<comm::Communicator> comm;
};

/// Tells the other ranks that this one skips its next collective call because of `error`.
void refuse_call(const Rank& rank, Arg<"BaseException"> error);

/// Makes these methods call `refuse_call` if they raise before reaching the library. Their
/// communicator is that of the first argument that has one.
void mark_collective(nb::handle type, std::initializer_list<const char*> names);

void bind_windows(nb::module_& module, nb::class_<Rank>& communicator);
void bind_mailboxes(nb::module_& module, nb::class_<Rank>& communicator);
void bind_collectives(nb::class_<Rank>& communicator);

}  // namespace turnout::python
