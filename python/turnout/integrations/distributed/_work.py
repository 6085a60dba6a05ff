"""Calls in flight: the threads that run them in order, and the handles that PyTorch waits on."""

import queue
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

Call = Callable[[], object]


class Work(dist.Work):
    """It is complete once the results are written, on a GPU too."""

    def __init__(self, lane: "Lane", results: list[Tensor]) -> None:
        super().__init__()
        self.lane = lane
        self.sender: int | None = None
        self._results = results
        self._error: BaseException | None = None
        self._completed = False
        self._running = threading.Lock()
        self._running.acquire()

    def run(self, call: Call) -> None:
        try:
            call()
        except BaseException as error:
            self._error = error
        self._completed = True
        self._running.release()

    def join(self, seconds: float = 0) -> bool:
        seconds = min(seconds, threading.TIMEOUT_MAX) if seconds > 0 else -1
        while not self._completed and self.lane.is_current():
            self.lane.run_next()  # A future's callback waits for a call that is queued behind it.
        try:
            if not self._completed and self._running.acquire(timeout=seconds):
                self._running.release()
        except BaseException:  # Ctrl-C. Otherwise destroying the group would wait for the call.
            self.lane.abort()
            raise
        return self._completed

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if not self._completed and not self.join(timeout.total_seconds()):
            raise dist.DistBackendError(f"the call has not finished within {timeout}")
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._completed

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def source_rank(self) -> int:
        self.wait()
        if self.sender is None:
            raise ValueError("only a receive has a source rank")
        return self.sender

    _source_rank = source_rank

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        gpus = list({tensor.device for tensor in self._results if tensor.is_cuda})
        ended: torch.futures.Future[list[Tensor]] = torch.futures.Future(devices=[*gpus])
        # C++ callers, such as DistributedDataParallel, see an error only if a callback raises it.
        outcome: torch.futures.Future[list[Tensor]] = ended.then(lambda _: self.result())
        if self._completed or self.lane.is_current():
            self.join()
            ended.set_result(self._results)
        else:
            # Callbacks may make collectives, as PowerSGD's do. These then have the same place in
            # the order on every rank, whether this call has ended by now or not.
            self.lane.start(Work(self.lane, []), lambda: ended.set_result(self._results))
        return outcome


class Lane:
    """Runs calls in the order in which they are given. `abort` ends their waits."""

    def __init__(self, abort: Call) -> None:
        self.abort = abort
        self._calls: queue.SimpleQueue[tuple[Work, Call] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: Work | None = None
        self._lock = threading.Lock()

    def is_current(self) -> bool:
        """Whether the caller is on the lane's thread, as a future's callback may be."""
        return threading.current_thread() is self._thread

    def is_idle(self) -> bool:
        return (last := self._last) is None or last.is_completed()

    def start(self, work: Work, call: Call) -> Work:
        with self._lock:
            self._last = work
            self._calls.put((work, call))
            if self._thread is None or not self._thread.is_alive():  # A fork leaves it behind.
                # A daemon, so that a call that nobody answers cannot keep the process alive.
                self._thread = threading.Thread(target=self._serve, daemon=True)
                self._thread.start()
        return work

    def run(self, work: Work, call: Call) -> Work:
        """On the caller's thread, which is quicker."""
        self.join()
        work.run(call)
        work.wait()
        return work

    def join(self) -> None:
        if (last := self._last) is not None and not self.is_current():
            last.join()

    def stop(self) -> None:
        if self._thread is None or not self._thread.is_alive():
            return
        self._calls.put(None)
        if not self.is_current():
            self._thread.join()

    def run_next(self) -> bool:
        if (queued := self._calls.get()) is None:
            return False
        work, call = queued
        work.run(call)
        with self._lock:  # An idle lane keeps no tensor alive.
            if self._last is work:
                self._last = None
        return True

    def _serve(self) -> None:
        while self.run_next():
            pass
