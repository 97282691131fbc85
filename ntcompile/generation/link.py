"""The engine's own connection between the ranks of a process group, until one of them fails.

The user's group could not be given up at a failure, and NCCL would not let the user destroy it
while our CUDA graphs hold its collectives.

Each rank has a thread that waits for an alarm from the rank before it, or for that rank's sockets
to close. It passes the alarm on, and aborts NCCL, which frees a GPU that waits in a collective.
"""

from __future__ import annotations

import contextlib
import datetime
import enum
import pickle
import secrets
import threading
import weakref
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ntcompile._compat import distributed as compat

# Most messages fit in this many bytes, and so take one round.
_FRAME, _HEADER = 4096, 8
# A wait looks for a failure this often, and then gives what is under way as long again to arrive.
_PATIENCE = datetime.timedelta(seconds=0.5)
_CLOSING = datetime.timedelta(seconds=5)
_REJOINING = datetime.timedelta(seconds=60)
_FOREVER = datetime.timedelta(days=3650)


class Cause(enum.Enum):
    ERROR = enum.auto()
    # The ranks go on with smaller steps.
    MEMORY = enum.auto()
    # No later call can succeed.
    EXIT = enum.auto()


class Failure(NamedTuple):
    message: str
    cause: Cause = Cause.ERROR


def _framed(data: bytes, size: int) -> Tensor:
    whole = (len(data).to_bytes(_HEADER, "little") + data)[:size].ljust(size, b"\0")
    return torch.frombuffer(bytearray(whole), dtype=torch.uint8)


def _length(frame: np.ndarray) -> int:
    return _HEADER + int.from_bytes(frame[:_HEADER].tobytes(), "little")


def _unframed(frame: np.ndarray) -> Any:
    return pickle.loads(frame[_HEADER:].tobytes())


class Link:
    """Every rank makes one at the same time. The hosts talk over gloo."""

    def __init__(
        self, store: Any, rank: int, size: int, timeout: datetime.timedelta, has_nccl: bool
    ) -> None:
        self.rank, self.size, self.has_nccl = rank, size, has_nccl
        self._store, self._timeout = store, timeout
        self._hosts = compat.gloo(dist.PrefixStore("hosts", store), rank, size, timeout)
        connect = compat.nccl if has_nccl else compat.gloo
        self._devices = connect(dist.PrefixStore("devices", store), rank, size, timeout)
        # A checksum of the collectives that the host has launched or recorded, in their order.
        self.history = 0
        # What holds CUDA graphs of them. NCCL ends only once those are gone.
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self.failure: Failure | None = None
        self._lock = threading.Lock()
        self._has_failed, self._is_closed = threading.Event(), threading.Event()
        self._alarm: Any = None
        self._listener = threading.Thread(target=self._listen, name="ntcompile", daemon=True)
        self._listener.start()

    @classmethod
    def over(cls, group: Any, device: torch.device) -> Link:
        name = torch.tensor([secrets.randbits(62)], device=device)
        dist.all_reduce(name, dist.ReduceOp.MAX, group)
        store = dist.PrefixStore(f"ntcompile {name.item()}", group.get_group_store())
        has_nccl = device.type == "cuda" and "nccl" in dist.get_backend(group)
        return cls(store, group.rank(), group.size(), compat.timeout_of(group, device), has_nccl)

    def successor(self) -> Link:
        """Within a call. A rank that does not come soon has left it with an error."""
        self.close()
        store = dist.PrefixStore("next", self._store)
        store.set(str(self.rank), "")
        store.wait(list(map(str, range(self.size))), _REJOINING)
        return Link(store, self.rank, self.size, self._timeout, self.has_nccl)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's, from host to host."""
        data = pickle.dumps(value)
        frames = self._gather_frames(data, _FRAME)
        if (longest := max(map(_length, frames))) > _FRAME:
            frames = self._gather_frames(data, longest)
        return list(map(_unframed, frames))

    @torch.inference_mode(False)  # gloo's threads write to the tensor.
    def _gather_frames(self, data: bytes, size: int) -> np.ndarray:
        self.check()
        frames = np.empty((self.size, size), np.uint8)
        self._wait(compat.all_gather(self._hosts, torch.from_numpy(frames), _framed(data, size)))
        return frames

    def all_reduce(self, tensor: Tensor, label: str) -> None:
        self._run(label, compat.all_reduce, tensor)

    def all_gather(self, part: Tensor, label: str) -> Tensor:
        with torch.inference_mode(False):
            wholes = part.new_empty(self.size, *part.shape)
        self._run(label, compat.all_gather, wholes, part)
        return wholes

    def _run(self, label: str, collective: Any, *tensors: Tensor) -> None:
        self.check()
        if self.has_nccl and not self.history:  # NCCL now takes memory that PyTorch may hoard.
            torch.cuda.empty_cache()
        self.history = zlib.crc32(label.encode(), self.history)
        if self.has_nccl:
            collective(self._devices, *tensors)
        else:
            self._wait(collective(self._devices, *tensors))

    def _wait(self, work: Any) -> None:
        try:
            has_failed = False
            while not (work.is_completed() or has_failed):
                has_failed = self.failure is not None
                with contextlib.suppress(RuntimeError):
                    work.wait(_PATIENCE)
            if work.is_completed():
                work.wait()
                return
        except RuntimeError as error:
            self._has_failed.wait(_CLOSING.total_seconds())  # The alarm says more.
            self.fail(Failure(f"rank {self.rank} has lost the others: {error}"))
        finally:
            del work  # Or a traceback would keep its sockets open.
        self.check()

    def check(self) -> None:
        if (failure := self.failure) is not None:
            is_memory = failure.cause is Cause.MEMORY
            raise (torch.OutOfMemoryError if is_memory else RuntimeError)(failure.message)

    def fail(self, failure: Failure) -> None:
        """Sound the alarm, unless it has sounded."""
        with self._lock:
            if self.failure is not None:
                return
            self.failure = failure = failure._replace(message=failure.message[: _FRAME // 8])
            self._has_failed.set()
            if self.size > 1:
                with contextlib.suppress(RuntimeError):
                    frame = _framed(pickle.dumps(failure), _FRAME)
                    self._alarm = self._hosts.send([frame], (self.rank + 1) % self.size, 0)

    def _listen(self) -> None:
        if self.size == 1:
            self._has_failed.wait()
        else:
            self.fail(self._heard())
        if self._alarm is not None:
            with contextlib.suppress(RuntimeError):
                self._alarm.wait(_CLOSING)
        if self.has_nccl:
            self._devices.abort()
        self._is_closed.wait()
        # In this thread, since gloo ends an abandoned collective only once a peer has got here.
        self._alarm = self._hosts = self._devices = None

    def _heard(self) -> Failure:
        previous, frame = (self.rank - 1) % self.size, _framed(b"", _FRAME)
        try:
            self._hosts.recv([frame], previous, 0).wait(_FOREVER)
        except RuntimeError:
            return Failure(f"rank {previous} has ended, or cannot be reached", Cause.EXIT)
        return _unframed(frame.numpy())

    def close(self) -> None:
        self.fail(Failure(f"rank {self.rank} has ended", Cause.EXIT))
        for graphs in list(self.graphs):
            graphs.clear()
        self._is_closed.set()
        if threading.current_thread() is not self._listener:  # Any thread may collect garbage.
            self._listener.join(_CLOSING.total_seconds())
