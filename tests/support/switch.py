"""A loopback address that leads to one server and then to another, as a managed service's does."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    for each in source, target:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.to)) as server:
            for each in server, self.request:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_copy, args=(server, self.request), daemon=True).start()
            _copy(self.request, server)


@contextmanager
def switch(port):
    """Yield a server whose new connections go to the port `to`. Open ones stay where they are."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Forward) as server:
        server.to, server.daemon_threads, server.block_on_close = port, True, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
