"""Calls in flight: the threads that run them in order, and the handles that PyTorch waits on."""

import queue
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor


class Work(dist.Work):
    """It is complete once the results are written, on a GPU too."""

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self.sender: int | None = None
        self._results = results
        self._error: BaseException | None = None
        self._completed = False
        self._running = threading.Lock()
        self._running.acquire()

    def run(self, call: Callable[[], object]) -> None:
        try:
            call()
        except BaseException as error:
            self._error = error
        self._completed = True
        self._running.release()

    def join(self, seconds: float = -1) -> bool:
        if not self._completed and self._running.acquire(timeout=seconds):
            self._running.release()
        return self._completed

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if not self.join(timeout.total_seconds() or -1):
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

        def end() -> None:
            self.join()
            ended.set_result(self._results)

        if self._completed:
            end()
        else:  # Not on the call's thread, since a callback may wait for another call.
            threading.Thread(target=end, daemon=True).start()
        return outcome


_Calls = queue.SimpleQueue[tuple[Work, Callable[[], object]] | None]


class Lane:
    """Runs calls in the order in which they are given."""

    def __init__(self) -> None:
        self._calls: _Calls | None = None
        self._last: Work | None = None
        self._lock = threading.Lock()

    def start(self, work: Work, call: Callable[[], object]) -> Work:
        with self._lock:
            self._last = work
            if self._calls is None:
                self._calls = queue.SimpleQueue()
                # A daemon, so that a call that nobody answers cannot keep the process alive.
                threading.Thread(target=self._serve, args=(self._calls,), daemon=True).start()
            self._calls.put((work, call))
        return work

    def run(self, work: Work, call: Callable[[], object]) -> Work:
        """On the caller's thread, which is quicker and hears Ctrl-C."""
        self.join()
        work.run(call)
        work.wait()
        return work

    def join(self) -> None:
        if (last := self._last) is not None:
            last.join()

    def stop(self) -> None:
        if self._calls is not None:
            self._calls.put(None)
        self._calls = None

    def _serve(self, calls: _Calls) -> None:
        with torch.inference_mode():  # The only mode in which any tensor may be written.
            while (queued := calls.get()) is not None:
                queued[0].run(queued[1])
                with self._lock:  # An idle lane keeps no tensor alive.
                    if self._last is queued[0]:
                        self._last = None
                del queued
