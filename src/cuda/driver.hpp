#pragma once

#include <cuda.h>

#include <string>

namespace turnout::cuda {

/// The version at which every driver function is looked up, and so the oldest usable driver.
inline constexpr int kDriverApiVersion = 12000;

// The table's members carry the driver's own names, which cuda.h maps to versioned symbols.
#define TURNOUT_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetCurrent)                \
  X(cuTensorMapEncodeTiled)

struct Driver {
  int version = 0;  ///< The newest CUDA that the driver runs, such as 12080 for 12.8.
  int device_count = 0;
#define TURNOUT_DECLARE(name) decltype(&::name) name = nullptr;
  TURNOUT_DRIVER_FUNCTIONS(TURNOUT_DECLARE)
#undef TURNOUT_DECLARE
};

/// Opens and initializes the driver on first use. Throws Unavailable, saying why, if it cannot.
[[nodiscard]] const Driver& driver();

/// Throws an Error that names `action` and the driver's reason, unless `result` is success.
void check(CUresult result, const char* action);

}  // namespace turnout::cuda
