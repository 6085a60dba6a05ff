/* A C program for NCCL, in which one thread drives three ranks. Each passes its number to the next,
 * and then they add them up. Its buffers are the host's, so run it with TURNOUT_NCCL_DEVICE=cpu. */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

enum { kRanks = 3 };

static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s\n", ncclGetLastError(NULL));
  exit(1);
}

int main(void) {
  ncclComm_t comms[kRanks];
  int own[kRanks] = {1, 20, 300};
  int received[kRanks];
  int sums[kRanks];
  check(ncclCommInitAll(comms, kRanks, NULL));

  check(ncclGroupStart());
  for (int rank = 0; rank < kRanks; ++rank) {
    check(ncclSend(&own[rank], 1, ncclInt, (rank + 1) % kRanks, comms[rank], NULL));
    check(ncclRecv(&received[rank], 1, ncclInt, (rank + kRanks - 1) % kRanks, comms[rank], NULL));
  }
  check(ncclGroupEnd());

  check(ncclGroupStart());
  for (int rank = 0; rank < kRanks; ++rank)
    check(ncclAllReduce(&received[rank], &sums[rank], 1, ncclInt, ncclSum, comms[rank], NULL));
  check(ncclGroupEnd());

  printf("rank 0 received %d, and the sum is %d\n", received[0], sums[0]);
  for (int rank = 0; rank < kRanks; ++rank) check(ncclCommDestroy(comms[rank]));
  return 0;
}
