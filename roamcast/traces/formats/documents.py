"""This module streams the items of a JSON document, without loading all of it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import ijson

from roamcast.models.errors import RoamcastError
from roamcast.traces.columns import count_known
from roamcast.traces.sources import NotATrace, Source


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
        # Other text, such as a log or a file of settings, may begin with a bracket too.
        kind = RoamcastError if n or "json" in source.suffix else NotATrace
        raise kind(f"{source} is not whole JSON after {n:,} items: {why}") from None


def rows_in(item: Any, chosen: Mapping[str, str]) -> list[Any]:
    """Return the rows of a frame that pandas wrote by columns, by index or split, or else `item`.

    The keys of the rows become the column `index`.
    """
    match item:
        case {"columns": list(names), "data": list(rows)} if {list} == set(map(type, rows)):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    parts = list(item.values()) if type(item) is dict else []
    if not parts or any(type(part) is not dict or part.keys() != parts[0].keys() for part in parts):
        return [item]
    if count_known(parts[0], chosen) > count_known(item, chosen):
        return [{"index": key} | row for key, row in item.items()]
    return [{"index": key} | {name: item[name][key] for name in item} for key in parts[0]]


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
