"""A loopback proxy in front of a test server. It can be cut, and can ask for TLS and SASL."""

import asyncio
import struct
import threading
from contextlib import suppress

SASL_HANDSHAKE, API_VERSIONS, SASL_AUTHENTICATE = 17, 18, 36
AUTHENTICATION_FAILED = 58


class Gateway:
    def __init__(self, port, server_port, tls=None, login=None):
        """`login` is the user and password of Kafka's SASL/PLAIN, which Tansu does not have."""
        self._server_port, self._login, self._open, self._writers = server_port, login, True, set()
        self._loop = asyncio.new_event_loop()
        listening = asyncio.start_server(self._serve, "127.0.0.1", port, ssl=tls)
        self._server = self._loop.run_until_complete(listening)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut()

    def cut(self):
        self._open = False
        self._loop.call_soon_threadsafe(lambda: [w.transport.abort() for w in self._writers])

    def mend(self):
        self._open = True

    async def _serve(self, from_client, to_client):
        writers = [to_client]
        with suppress(OSError, EOFError):
            if self._open:
                from_server, to_server = await asyncio.open_connection(
                    "127.0.0.1", self._server_port
                )
                writers.append(to_server)
                self._writers.update(writers)
                if not self._login or await self._admits(
                    from_client, to_client, from_server, to_server
                ):
                    await asyncio.gather(
                        _copy(from_client, to_server), _copy(from_server, to_client)
                    )
        for writer in writers:
            self._writers.discard(writer)
            writer.close()

    async def _admits(self, from_client, to_client, from_server, to_server):
        while True:
            request = await _frame(from_client)
            api, version, correlation = struct.unpack_from(">hh4s", request)
            if api == API_VERSIONS:
                to_server.write(_framed(request))
                to_client.write(_framed(await _frame(from_server)))
            elif api == SASL_HANDSHAKE:
                to_client.write(_framed(correlation + struct.pack(">hih5s", 0, 1, 5, b"PLAIN")))
            elif api == SASL_AUTHENTICATE:
                right = request.endswith("\0{}\0{}".format(*self._login).encode())
                answer = struct.pack(">hhi", 0 if right else AUTHENTICATION_FAILED, -1, 0)
                to_client.write(_framed(correlation + answer + bytes(8 * version)))
                return right
            else:
                return False


async def _frame(reader):
    return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))


def _framed(data):
    return len(data).to_bytes(4) + data


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()
