"""A web server for one explorer, on a background thread."""

import asyncio
import secrets
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

import panel as pn
from panel.io.server import get_server

from lvdask.core.errors import InputError, check_count

_MISSING_KEY_MESSAGE = "This is an lvdask dashboard. Open the whole address that lvdask printed."
_GOING_AWAY = 1001  # the WebSocket close code of a server that stops


class Server:
    """A running server.

    Attributes
    ----------
    url : str
        It ends in a random access key, since other users of this machine can connect to the port.
    """

    def __init__(self, create_layout: Callable[[], Any], port: int, address: str) -> None:
        if check_count("port", port, 0) > 65535:
            raise InputError(f"port must be at most 65535, not {port}")
        key = secrets.token_hex(12)
        options = {
            "panel": {
                f"/{key}": lambda: create_layout(),
                "/": lambda: pn.pane.Str(_MISSING_KEY_MESSAGE),
            },
            "port": port,
            "address": address,
            # A tunnel or proxy changes the origin; the access key excludes other sites.
            "websocket_origin": ["*"],
            "title": "lvdask",
            "location": False,
        }
        started: Future[int] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run_server(options, started)), daemon=True
        )
        try:
            # Test the port first: Tornado leaves its socket open when it cannot bind.
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            socket.create_server((address, port), family=family).close()
            self._thread.start()
            port = started.result()
        except OSError as error:
            raise InputError(
                f"cannot listen on {address} at port {port} ({error.strerror}): choose another"
            ) from error
        host = socket.gethostname() if address in ("0.0.0.0", "::", "") else address
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/{key}"

    def stop(self) -> None:
        """Stop serving. The explorer keeps its state."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<lvdask dashboard at {self.url}>"

    async def _run_server(self, options: dict[str, Any], started: Future[int]) -> None:
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        try:
            server = get_server(**options)
            server.start()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(server.port or 0)
        await self._stopping.wait()
        server.unlisten()
        await _close_websockets(server)
        await server.stop_async()


async def _close_websockets(server: Any) -> None:
    """Close the WebSocket of each open page, and wait until Bokeh has handled the closure.

    Bokeh's ``stop_async`` detaches sessions but leaves their sockets open, and its close handler
    then raises AssertionError. Tornado aborts a socket whose peer does not reply within 5 s.
    """
    while connections := list(server._tornado._clients):
        for connection in connections:
            connection._socket.close(_GOING_AWAY)
        await asyncio.sleep(0.01)
