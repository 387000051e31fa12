"""The `backup` command, which copies the state of a running `serve`."""

import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

from roamcast.cli import options as o
from roamcast.cli.terminal import say
from roamcast.models.errors import RoamcastError
from roamcast.web.access import PORT, tokens_in

PATIENCE_S = 600  # The server makes its copy before it sends the first byte.


def backup(
    out: Annotated[Path, typer.Argument(help="The state file to write.")],
    server: Annotated[
        str, o.common("server", "The address of the running `roamcast serve`.", metavar="URL")
    ] = f"http://127.0.0.1:{PORT}",
    token: Annotated[str | None, o.common("token", "The server's token for full access.")] = None,
    token_file: Annotated[
        Path | None, o.common("token-file", "The server's file of tokens.", exists=True)
    ] = None,
) -> None:
    """Copy the state of a running `roamcast serve` to a file, with every post it has answered.

    To restore it, start `roamcast serve --state` on that file.
    """
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import ProxyHandler, Request, build_opener

    from roamcast.traces.write import Files

    if not server.startswith(("http://", "https://")):
        raise RoamcastError(f"--server must be a URL such as http://127.0.0.1:{PORT}")
    if Path(f"{out}-wal").exists():
        raise RoamcastError(f"{out} is, or was, a running server's own state: choose another name")
    request = Request(f"{server.rstrip('/')}/backup")
    if token := token or (tokens_in(token_file)[0] if token_file else None):
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    os.umask(0o077)  # The copy holds every user's places.
    try:
        with (
            build_opener(ProxyHandler({})).open(request, timeout=PATIENCE_S) as reply,
            Files().writing(out) as file,
        ):
            shutil.copyfileobj(reply, file)
            if reply.length:
                raise RoamcastError(f"{server} stopped before the copy was whole: run this again")
    except HTTPError as error:
        why = error.read(500).decode(errors="replace")
        raise RoamcastError(f"{server} answered {error.code}: {why}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise RoamcastError(f"cannot reach {server} ({error}): correct --server") from None
    say(f"The state is in {out}.")
