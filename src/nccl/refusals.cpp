// NCCL's other symbols. They exist so that programs load, and read none of their arguments.
#include "nccl/results.hpp"

namespace turnout::nccl {

/// Laid out as ncclTeam_t: its number of ranks, this rank's index, and its stride.
struct EmptyTeam {
  int size;
  int index;
  int stride;
};

namespace {

ncclResult_t refuse_function(const char* function) {
  return report(function, std::make_exception_ptr(UsageError("Turnout does not implement it")));
}

}  // namespace
}  // namespace turnout::nccl

#define TURNOUT_REFUSE(name)                                                       \
  extern "C" ncclResult_t name() { return turnout::nccl::refuse_function(#name); } \
  TURNOUT_NCCL_ALIAS(name)

/// For a function that returns no ncclResult_t.
#define TURNOUT_REFUSE_WITH(value, name)   \
  extern "C" decltype(value) name() {      \
    turnout::nccl::refuse_function(#name); \
    return value;                          \
  }                                        \
  TURNOUT_NCCL_ALIAS(name)

TURNOUT_REFUSE(ncclCommRegister);
TURNOUT_REFUSE(ncclCommDeregister);
TURNOUT_REFUSE(ncclCommWindowRegister);
TURNOUT_REFUSE(ncclCommWindowDeregister);
TURNOUT_REFUSE(ncclCommRevoke);
TURNOUT_REFUSE(ncclCommShrink);
TURNOUT_REFUSE(ncclGroupSimulateEnd);
TURNOUT_REFUSE(ncclRedOpCreatePreMulSum);
TURNOUT_REFUSE(ncclRedOpDestroy);
TURNOUT_REFUSE(ncclResetDebugInit);
TURNOUT_REFUSE(ncclResetDebugInitInternal);

// The host's side of NCCL's device API.
TURNOUT_REFUSE(ncclDevCommCreate);
TURNOUT_REFUSE(ncclDevCommDestroy);
TURNOUT_REFUSE(ncclGinBarrierCreateRequirement);
TURNOUT_REFUSE(ncclLLA2ACreateRequirement);
TURNOUT_REFUSE(ncclLsaBarrierCreateRequirement);
TURNOUT_REFUSE_WITH(-1, ncclLLA2ACalcSlots);
TURNOUT_REFUSE_WITH(-1, ncclTeamRankToLsa);
TURNOUT_REFUSE_WITH(-1, ncclTeamRankToWorld);
TURNOUT_REFUSE_WITH(turnout::nccl::EmptyTeam(), ncclTeamLsa);
TURNOUT_REFUSE_WITH(turnout::nccl::EmptyTeam(), ncclTeamRail);
TURNOUT_REFUSE_WITH(turnout::nccl::EmptyTeam(), ncclTeamWorld);
