"""Asking a running `serve` or worker over HTTP, for the commands that have `--server`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from roamcast.cli import options as o
from roamcast.models.errors import RoamcastError
from roamcast.web.access import PORT, tokens_in

if TYPE_CHECKING:
    from http.client import HTTPResponse

type Token = tuple[str | None, Path | None]  # A token, or the file that holds it.

PATIENCE_S = 600  # A server copies all its state before it sends the first byte of a backup.


def full_token(
    token: Annotated[str | None, o.common("token", "The token of the --server.")] = None,
    token_file: Annotated[
        Path | None, o.common("token-file", "The file that holds the tokens of the --server.")
    ] = None,
) -> Token:
    """Return the options that give a server's token for full access."""
    return token, token_file


@contextmanager
def asking(
    server: str, token: Token, path: str, body: bytes | None = None
) -> Iterator[HTTPResponse]:
    """Send a GET, or with a body a POST, and yield the reply. Raises `RoamcastError` on failure."""
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import ProxyHandler, Request, build_opener

    if not server.startswith(("http://", "https://")):
        raise RoamcastError(f"--server must be a URL such as http://127.0.0.1:{PORT}")
    secret, file = token
    if not secret and file:
        if not file.exists():
            raise RoamcastError(f"there is no file {file}: correct --token-file")
        secret = tokens_in(file)[0]
    try:
        request = Request(server.rstrip("/").removesuffix("/locations") + path, body)
        if secret:
            request.add_unredirected_header("Authorization", f"Bearer {secret}")
        with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE_S) as reply:
            yield reply
    except HTTPError as error:
        why = error.read(500).decode(errors="replace")
        advice = ": pass --token or --token-file" if error.code == 401 else ""
        raise RoamcastError(f"{server} answered {error.code} {why}{advice}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise RoamcastError(f"cannot reach {server} ({error}): correct --server") from None
