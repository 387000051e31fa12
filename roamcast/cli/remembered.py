"""The settings that a state file remembers, for the commands that carry on with one."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings, inherited_options

if TYPE_CHECKING:
    from roamcast.state.sqlite import SqliteStore


def as_last_time(
    store: SqliteStore, file: str, settings: Settings, context: typer.Context, reset: bool = False
) -> Settings:
    """Fill in the settings that the command was not given, from those last used with the file.

    With `reset`, only the visit options are kept, since the state is bound to them.
    """
    sources = {name: context.get_parameter_source(name) for name in settings.options}
    given = [name for name, source in sources.items() if not source or source.name != "DEFAULT"]
    if reset:
        given += ["model", "zone_m", "explore_threshold"]
    elif not settings.places and (places := store.meta("places")):
        from roamcast.traces.places import read_places

        try:
            settings = replace(settings, places=read_places(Path(os.fsdecode(places))))
        except RoamcastError as error:
            raise RoamcastError(
                f"{error}; those were the last --places: give others, or pass --reset-options "
                "to `serve` with your tokens, since it drops those too"
            ) from None
    return replace(settings, **inherited_options(store.options(), given, file))


def remember_places(store: SqliteStore, settings: Settings) -> None:
    """Note in a state file where its named places are, or that it has none."""
    named = settings.places
    store.set_meta("places", os.fsencode(named.file.absolute()) if named else b"")
