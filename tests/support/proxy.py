"""A loopback TCP proxy in front of a test server, which can delay, stall, cut or rewrite."""

import queue
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit


class Proxy:
    """`url` is the server's URL through the proxy. `delay` is added to each round trip.

    `rewrite` is given each whole MongoDB request, and returns the one to send instead.
    """

    def __init__(self, url, delay=0.0, rewrite=None):
        parts = urlsplit(url)
        self._upstream = (parts.hostname, parts.port)
        self._delay, self._rewrite = delay, rewrite
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets, self._listing = [], threading.Lock()
        self._flowing = threading.Event()
        self._flowing.set()
        user, at, _ = parts.netloc.rpartition("@")
        parts = parts._replace(netloc=f"{user}{at}127.0.0.1:{self._listener.getsockname()[1]}")
        if parts.scheme == "mongodb" and "directConnection" not in parts.query:
            # Otherwise the driver learns the member's own address, and goes around the proxy.
            parts = parts._replace(query=f"{parts.query}&directConnection=true".lstrip("&"))
        self.url = parts.geturl()

    def __enter__(self):
        _spawn(self._accept)
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()
        self.resume()

    def cut(self):
        """Drop every open connection. New ones still get through."""
        with self._listing:
            sockets, self._sockets = self._sockets, []
        _close(*sockets)

    def stall(self):
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(self._upstream)
                except OSError:
                    _close(client)
                    continue
                self._pipe(client, server, self._rewrite)
                self._pipe(server, client, None)
                with self._listing:
                    self._sockets += [client, server]

    def _pipe(self, origin, destination, rewrite):
        with suppress(OSError):  # it may be closed already, which must not end the listener
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        under_way = queue.Queue(64)

        def read():
            with suppress(OSError):
                while data := rewrite_next() if rewrite else origin.recv(1 << 20):
                    under_way.put((time.monotonic() + self._delay / 2, data))
            under_way.put((0, b""))

        def rewrite_next():
            message = origin.recv(4, socket.MSG_WAITALL)
            if len(message) < 4:
                return b""
            rest = origin.recv(int.from_bytes(message, "little") - 4, socket.MSG_WAITALL)
            return rewrite(message + rest)

        def write():
            with suppress(OSError):
                for due, data in iter(under_way.get, (0, b"")):
                    time.sleep(max(0, due - time.monotonic()))
                    self._flowing.wait()
                    destination.sendall(data)
            _close(origin, destination)

        _spawn(read)
        _spawn(write)


def _spawn(work):
    threading.Thread(target=work, daemon=True).start()


def _close(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
