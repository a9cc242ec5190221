"""The place of `process` and `python`: a child process, a socket pair, and memory that has no name."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import mmap
import os
import select
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import IO, Any

import attrs

from .._errors import LoadError
from .._places import Link, LinkLost, Place
from .._plugins.catalogue import CORE
from .contact import how_to_install

#: A message with this many bytes in its buffers has them in shared memory.
SHARED_FROM = 256 << 10
_ALIGNMENT = 64
#: A socket that has room at all takes this many bytes, on any system.
_SURE_TO_FIT = 1024
#: The size of a message's head, the count of its buffers, and whether those are shared.
_FRAME = struct.Struct("<QI?")
_START_SECONDS, _EXIT_SECONDS = 120.0, 5.0

#: It must say what is wrong in any Python 3, with or without a core. It runs none of the parent's script.
_CHILD = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.util, json, socket
end, given, problem = socket.socket(fileno=int(sys.argv[2])), json.load(sys.stdin), ""
sys.argv[:], sys.path[:] = given["argv"], given["path"] or sys.path
try:
    from msr_framework._elsewhere.far import serve_parent
except Exception as error:
    found = importlib.util.find_spec("msr_framework")
    problem = "has another version of, or a broken, {} (%r)" % error if found else "does not have {}"
end.sendall(json.dumps(problem).encode() + b"\\n")
problem or serve_parent(end)
"""
#: The leader of the child's process group. The child could not watch for itself while a stage holds the GIL.
_WATCHER = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
os.read(0, 1)
os.killpg(0, signal.SIGKILL)
"""

#: What must close when this process ends, so that the other side knows. A fork's child must not keep it.
_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_ends() -> None:
    for end in list(_ends):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_ends)


@attrs.frozen
class ChildProcess(Place):
    """It keeps what a child inherits, so that one that is started again starts alike."""

    #: None is this interpreter, with our `sys.path`.
    python: str | None = None
    _path: list[str] = attrs.field(factory=lambda: [it for it in sys.path if isinstance(it, str)], init=False)
    _environment: dict[str, str] = attrs.field(factory=lambda: dict(os.environ), init=False, repr=False)
    _folder: str = attrs.field(factory=os.getcwd, init=False)

    def has_own_plugins(self) -> bool:
        return self.python is not None

    def problem(self) -> str:
        if os.name != "posix":
            return (
                "a lane in a process needs Linux or macOS; on Windows, use WSL or leave the lane where it is"
            )
        if self.python is None or shutil.which(self.python):
            return ""
        folder, inside, _ = self.python.rpartition("/bin/")
        if not inside or os.path.exists(self.python):
            return f"{self.python} is no interpreter; expected a path like .venv/bin/python"
        make = f"python3 -m venv {shlex.quote(folder)} && {how_to_install(self.python, [CORE])}"
        return f"there is no interpreter {self.python}; make it with: {make}"

    def start(self, lane: str) -> Link:
        if problem := self.problem():
            raise LoadError(problem)
        python = self.python or sys.executable
        link = _ChildLink()
        try:
            given = {"argv": sys.argv, "path": None if self.python else self._path}
            if problem := link.start(python, lane, given, cwd=self._folder, env=self._environment):
                mend = how_to_install(python, [CORE])
                raise LoadError(f"{python} {problem.replace('{}', CORE, 1)}; install ours with: {mend}")
        except BaseException as error:
            link.close()
            if isinstance(error, OSError | ValueError | LinkLost):
                raise LoadError(f"{python} did not start as a Python interpreter: {error}") from error
            raise
        return link


class SocketLink:
    """Either end. Large buffers go in a nameless file, which lives only while someone holds it."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._arrived = bytearray()
        self._files: deque[int] = deque()
        self._fault = ""
        end.set_inheritable(False)
        _ends.add(end)
        # Not in `close`: another thread may be about to use the descriptor.
        weakref.finalize(self, end.close).atexit = False

    def send(self, head: bytes, buffers: Sequence[memoryview]) -> None:
        sizes = [buffer.nbytes for buffer in buffers]
        shared = sum(sizes) >= SHARED_FROM
        frame = _FRAME.pack(len(head), len(sizes), shared) + struct.pack(f"<{len(sizes)}Q", *sizes) + head
        try:
            if not shared:
                self._socket.sendall(b"".join([frame, *buffers]))
                return
            with _nameless_file() as file:
                for offset, buffer in zip(_offsets(sizes), buffers, strict=False):
                    file.seek(offset)
                    file.write(buffer)
                file.truncate(_offsets(sizes)[-1])
                if (sent := socket.send_fds(self._socket, [frame], [file.fileno()])) < len(frame):
                    self._socket.sendall(frame[sent:])
        except OSError as error:
            # The receiver tells of it. Nothing may follow a message that is missing.
            self._break(error)

    def receive(self) -> tuple[bytes, Sequence[memoryview]]:
        try:
            size, count, shared = _FRAME.unpack(self._read(_FRAME.size))
            sizes = struct.unpack(f"<{count}Q", self._read(8 * count)) if count else ()
            head = bytes(self._read(size))
            if not shared:
                return head, [memoryview(self._read(size)) for size in sizes]
            *offsets, total = _offsets(sizes)
            memory = _mapped(self._files.popleft(), total)
            return head, [memory[at : at + size] for at, size in zip(offsets, sizes, strict=True)]
        except OSError as error:
            self._break(error)
            raise LinkLost(self._fault or self._why_it_ended()) from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _why_it_ended(self) -> str:
        return "its parent has ended"

    def _break(self, error: OSError) -> None:
        if not isinstance(error, ConnectionError):
            self._fault = self._fault or f"its link failed: {error}"
            SocketLink.close(self)

    def _read(self, size: int) -> bytearray:
        arrived = self._arrived
        while len(arrived) < size:
            data, files, flags, _ = socket.recv_fds(self._socket, 1 << 16, 4)
            self._files += files
            if flags & socket.MSG_CTRUNC:
                raise OSError("too many open files")
            if not data:
                raise ConnectionResetError
            arrived += data
        taken = arrived[:size]
        del arrived[:size]
        return taken


class _ChildLink(SocketLink):
    def __init__(self) -> None:
        ours, self._theirs = socket.socketpair()
        super().__init__(ours)
        self._lifeline, self._watched = socket.socketpair()
        _ends.update([self._theirs, self._lifeline])
        #: The watcher, and then the child.
        self._processes: list[subprocess.Popen[bytes]] = []
        self._closing = threading.RLock()
        self._room = select.poll()
        self._room.register(ours, select.POLLOUT)
        #: What could block, for a thread of its own. The oldest stays here until it has gone.
        self._unsent: deque[tuple[bytes, Sequence[memoryview]]] = deque()
        self._has_unsent, self._is_closed = threading.Semaphore(0), False
        threading.Thread(target=self._send_unsent, name="msr-link-writer", daemon=True).start()

    def send(self, head: bytes, buffers: Sequence[memoryview]) -> None:
        """It never blocks, so that the lane can end requests while a child reads nothing."""
        if not self._unsent and not buffers and len(head) <= _SURE_TO_FIT and self._room.poll(0):
            super().send(head, buffers)
        elif not self._is_closed:
            self._unsent.append((head, buffers))
            self._has_unsent.release()

    def _send_unsent(self) -> None:
        while self._has_unsent.acquire() and not self._is_closed:
            super().send(*self._unsent[0])
            self._unsent.popleft()
        self._unsent.clear()

    def start(self, python: str, lane: str, given: object, **inherited: Any) -> str:
        """Gives what the interpreter lacks. In a group of its own, the child gets no Ctrl-C but from us."""
        with self._theirs, self._watched:
            watching = [sys.executable, "-I", "-S", "-c", _WATCHER]
            self._processes.append(subprocess.Popen(watching, stdin=self._watched.fileno(), process_group=0))
            end, group = self._theirs.fileno(), self._processes[0].pid
            command = [python, "-c", _CHILD, f"msr-lane-{lane}", str(end)]
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[end], process_group=group, **inherited
            )
            self._processes.append(child)
        assert child.stdin is not None
        with contextlib.suppress(BrokenPipeError), child.stdin:
            child.stdin.write(json.dumps(given).encode())
        self._socket.settimeout(_START_SECONDS)
        line = b""
        try:
            while not line.endswith(b"\n"):
                line += self._read(1)
        except ConnectionError:
            raise LinkLost(self._why_it_ended()) from None
        self._socket.settimeout(None)
        return str(json.loads(line))

    def close(self) -> None:
        with self._closing:
            # Until the watcher is waited for, no other group can have its number.
            if self._processes and self._processes[0].returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._processes[0].pid, signal.SIGKILL)
            self._is_closed = True
            self._has_unsent.release()
            self._lifeline.close()
            super().close()
            for process in self._processes:
                process.kill()
                # A driver that hangs can keep even a killed process from ending.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_SECONDS)

    def _why_it_ended(self) -> str:
        try:
            status = self._processes[-1].wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "its process has closed the link"
        if status >= 0:
            return f"its process exited with status {status}"
        name = next((it.name for it in signal.Signals if it == -status), f"signal {-status}")
        return f"its process was killed by {name}" + ", as when memory runs out" * (name == "SIGKILL")


def _offsets(sizes: Sequence[int]) -> list[int]:
    """Where each buffer starts, and then the size of them all."""
    return list(itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


def _nameless_file() -> IO[bytes]:
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create("msr-chunk"), "wb")
    return tempfile.TemporaryFile()


def _mapped(file: int, size: int) -> memoryview:
    """Python's `mmap` would keep a descriptor for each chunk that is held, and a process has few."""
    import ctypes

    library = _c_library()
    try:
        address = library.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file, 0)
    finally:
        os.close(file)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # ctypes keeps a class for each length, so few lengths are used.
    memory = (ctypes.c_ubyte * (1 << size.bit_length())).from_address(address)
    weakref.finalize(memory, library.munmap, address, size).atexit = False
    return memoryview(memory).cast("B")[:size]


@functools.cache
def _c_library() -> Any:
    from ctypes import CDLL, c_int, c_int64, c_size_t, c_void_p

    library = CDLL(None, use_errno=True)
    library.mmap.argtypes, library.mmap.restype = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64], c_void_p
    library.munmap.argtypes = [c_void_p, c_size_t]
    return library
