"""The `backup` command, which copies the state of a running `serve`."""

import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

from roamcast.cli import options as o
from roamcast.cli.groups import Group
from roamcast.cli.remote import Token, asking, full_token
from roamcast.cli.terminal import say
from roamcast.models.errors import RoamcastError
from roamcast.web.access import PORT


def backup(
    *,
    out: Annotated[Path, typer.Argument(help="The state file to write.")],
    server: Annotated[
        str, o.common("server", "The address of the running `roamcast serve`.", metavar="URL")
    ] = f"http://127.0.0.1:{PORT}",
    token: Annotated[Token, Group(full_token)],
) -> None:
    """Copy the state of a running `roamcast serve` to a file, with every post it has answered.

    To restore it, start `roamcast serve --state` on that file.
    """
    from roamcast.traces.write import Files

    if Path(f"{out}-wal").exists():
        raise RoamcastError(f"{out} is, or was, a running server's own state: choose another name")
    os.umask(0o077)  # The copy holds every user's places.
    with asking(server, token, "/backup") as reply, Files().writing(out) as file:
        shutil.copyfileobj(reply, file)
        if reply.length:
            raise RoamcastError(f"{server} stopped before the copy was whole: run this again")
    say(f"The state is in {out}.")
