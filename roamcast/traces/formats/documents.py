"""This module streams the items of a JSON document, without loading all of it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import ijson

from roamcast.models.errors import RoamcastError
from roamcast.traces.columns import count_known
from roamcast.traces.sources import Source


def items(source: Source, path: str) -> Iterator[tuple[int, Any]]:
    """Yield the values at an ijson path such as `locations.item`, each with its number from 1.

    Raises `RoamcastError` if the JSON is malformed or cut short.
    """
    data, n = ijson.from_iter(map(str.encode, source.pieces())), 0
    try:
        for n, item in enumerate(ijson.items(data, path, use_float=True, multiple_values=True), 1):
            yield n, item
    except ijson.JSONError as error:
        why = str(error).strip("b'").splitlines()[0].split("\\n")[0]
        raise RoamcastError(f"{source} is not whole JSON after {n:,} items: {why}") from None


def path_of_items(source: Source, chosen: Mapping[str, str]) -> str:
    """Return the ijson path of the array whose objects look most like events.

    The path is "", meaning the document itself, if no array of objects is found. `chosen` holds
    the caller's column names. Raises `RoamcastError` if several arrays look equally like events.
    """
    if (head := source.head().lstrip()).startswith("["):
        return "item"
    if usual := re.search(r'"(features|locations)"\s*:\s*\[\s*\{', head):
        return f"{usual[1]}.item"
    keys: defaultdict[str, set[str]] = defaultdict(set)
    with suppress(ijson.JSONError):  # `items` reports the error later.
        for path, event, key in ijson.parse(ijson.from_iter(map(str.encode, source.pieces()))):
            if event == "map_key" and path.endswith(".item") and path.count(".") < 3:
                keys[path].add(key)
    known = {path: count_known(names, chosen) for path, names in keys.items()}
    best = [path for path, n in known.items() if n == max(known.values())]
    if len(best) > 1 and known[best[0]] > 1:
        names = " and ".join(path.removesuffix(".item")[:40] for path in best[:2])
        raise RoamcastError(
            f"{source} has several arrays of events, such as {names}: make them one"
        )
    return best[0] if best else ""
