"""A link between hosts is a TCP connection, which reads and fills a ring of slots at each end.

After the handshake it carries only messages, each behind its two lengths. Keep-alives are the kernel's.
"""

import hmac
import mmap
import os
import queue
import secrets
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from urllib.parse import urlsplit

from pipe.errors import PipelineError
from pipe.transport.handshake import admit, greet, open_port
from pipe.transport.link import CONNECT_SECONDS, LinkClosed, LinkSize, MalformedMessage, Matrix
from pipe.transport.slots import Place, Slots, read_message, ring_bytes

SCHEME = "tcp://"
CUT_SECONDS = 15  # without an acknowledgement. The kernels send those, so a slow process does not matter
_DIAL_SECONDS = 15.0
_LENGTHS = struct.Struct("<QQ")  # of the payload and of the header, which follow


class TcpListener:
    """This waits for one sender. `address` holds no secret, and is good for this link alone."""

    def __init__(self, host: str, size: LinkSize, secret: bytes) -> None:
        self._size = size
        try:
            self._port = open_port(host)
        except OSError as error:
            raise PipelineError(f"could not listen for a link on {host}: {error}") from error
        bracketed = f"[{host}]" if ":" in host else host
        self.address = f"{SCHEME}{bracketed}:{self._port.getsockname()[1]}/{secrets.token_hex(8)}"
        self._sender: Future[socket.socket] = Future()
        self._accepted = False
        key = _key(secret, self.address)
        threading.Thread(target=self._admit, args=(key,), name="pipe-link", daemon=True).start()

    def accept(self) -> "TcpReceiver":
        try:
            connection = self._sender.result(CONNECT_SECONDS)
        except OSError as error:
            self.close()
            raise LinkClosed("no sender connected") from error
        self._accepted = True
        return TcpReceiver(connection, self._size)

    def close(self) -> None:
        _shut(self._port)
        if not self._accepted:
            self._sender.add_done_callback(_hang_up)

    def _admit(self, key: bytes) -> None:
        with self._port:
            try:
                self._sender.set_result(admit(self._port, key))
            except OSError as error:
                self._sender.set_exception(error)


class TcpSender:
    """This writes what the socket takes at once, and leaves the rest to a thread."""

    def __init__(self, address: str, size: LinkSize, secret: bytes) -> None:
        self._slots, where = Slots(_take_memory(size), size), urlsplit(address)
        connection = None
        try:
            connection = socket.create_connection((where.hostname, where.port or 0), _DIAL_SECONDS)
            greet(connection, _key(secret, address))
        except OSError as error:
            if connection:
                connection.close()
            raise PipelineError(f"could not open a link to {where.netloc}: {error}") from error
        self._connection = _tuned(connection)
        self._backlog: deque[memoryview] = deque()
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._write_backlog, name="pipe-link", daemon=True).start()

    @property
    def memory(self) -> memoryview:
        return memoryview(self._slots.memory)

    def reserve(self, shapes: Sequence[tuple[int, int]]) -> list[Matrix]:
        return self._slots.reserve(shapes)

    def send(self, header: bytes, matrices: Sequence[Matrix] = ()) -> None:
        place = self._slots.write(header, matrices)
        lengths = _LENGTHS.pack(place.payload_bytes, place.header_bytes)
        parts = [memoryview(lengths), self.memory[place.start : place.end]]
        with self._changed:
            if self._closed:
                raise LinkClosed
            written = 0 if self._backlog else self._write_at_once(parts)
            for part in parts:
                if written < len(part):
                    self._backlog.append(part[written:])
                    self._changed.notify()
                written = max(written - len(part), 0)

    def close(self) -> None:
        """Closes the link once all that was sent has gone out."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _write_at_once(self, parts: list[memoryview]) -> int:
        try:
            return self._connection.sendmsg(parts, (), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise LinkClosed from error

    def _write_backlog(self) -> None:
        with suppress(OSError):
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._backlog or self._closed)
                if not self._backlog:
                    break
                self._connection.sendall(self._backlog[0], socket.MSG_NOSIGNAL)
                self._backlog.popleft()  # only now may `send` write again
        self.close()
        _shut(self._connection)
        self._connection.close()


class TcpReceiver:
    """This fills the slots on a thread, so that a message travels while the stage computes on another."""

    def __init__(self, connection: socket.socket, size: LinkSize) -> None:
        self._connection, self._slots = _tuned(connection), Slots(_take_memory(size), size)
        self._arrived: queue.SimpleQueue[Place | None] = queue.SimpleQueue()  # None is the end
        self._bell = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)  # counts those
        weakref.finalize(self, os.close, self._bell).atexit = False
        threading.Thread(target=self._read, name="pipe-link", daemon=True).start()

    @property
    def memory(self) -> memoryview:
        return memoryview(self._slots.memory)

    def fileno(self) -> int:
        return self._bell

    def receive(self) -> tuple[bytes, list[Matrix]]:
        os.eventfd_read(self._bell)
        if (place := self._arrived.get()) is None:
            self._announce(None)
            raise LinkClosed
        try:
            if place.end - place.start > self._slots.slot_bytes:
                raise MalformedMessage(f"its {place.end - place.start} bytes do not fit a slot")
            return read_message(self._slots.memory, place)
        except MalformedMessage:
            self.close()
            raise

    def close(self) -> None:
        _shut(self._connection)

    def _read(self) -> None:
        lengths = bytearray(_LENGTHS.size)
        with self._connection, suppress(OSError):
            while self._fill(memoryview(lengths)):
                place = Place(self._slots.take(), *_LENGTHS.unpack(lengths))
                if place.end - place.start > self._slots.slot_bytes:
                    self._announce(place)  # for `receive` to refuse
                    break
                if not self._fill(self.memory[place.start : place.end]):
                    break
                self._announce(place)
        self._announce(None)

    def _fill(self, room: memoryview) -> bool:
        while room and (count := self._connection.recv_into(room, 0, socket.MSG_WAITALL)):
            room = room[count:]
        return not room

    def _announce(self, place: Place | None) -> None:
        self._arrived.put(place)
        os.eventfd_write(self._bell, 1)


def _key(secret: bytes, address: str) -> bytes:
    """Returns one link's key, so that a sender of an earlier epoch cannot join a link on the same port."""
    return hmac.digest(secret, urlsplit(address).path.encode(), "sha256")


def _take_memory(size: LinkSize) -> mmap.mmap:
    return mmap.mmap(-1, ring_bytes(size), mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


def _tuned(connection: socket.socket) -> socket.socket:
    connection.setblocking(True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 1),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, 1000 * CUT_SECONDS),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def _hang_up(sender: Future[socket.socket]) -> None:
    if not sender.exception():
        sender.result().close()


def _shut(connection: socket.socket) -> None:
    """Wakes the thread that owns the socket, which then closes it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
