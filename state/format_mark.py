"""The mark on a whole store: the latest format that it may hold, its grid and its visit rule.

A release raises the mark's format before it writes its first value. An older release then refuses
the whole store with a clear message, instead of stumbling over a value that it cannot read.
"""

from roamcast.models.errors import RoamcastError
from roamcast.models.geo.grid import PLACE_M
from roamcast.state.formats import FORMAT
from roamcast.state.migrations import refuse_later


def new_mark(rule: str) -> str:
    """Return the mark of a new store whose visits are found with `rule`."""
    return f"{FORMAT} {PLACE_M} {rule}"


def raised_mark(mark: str) -> str:
    """Return a mark with its format raised to the current one, if it is older."""
    version, _, rest = mark.partition(" ")
    return f"{FORMAT} {rest}" if version.isdecimal() and int(version) < FORMAT else mark


def check_mark(mark: str, rule: str, holder: str, whose: str, otherwise: str) -> None:
    """Raise if a store is of a later format, another grid, or another visit rule than `rule`.

    An empty `rule` matches any. The other arguments are for the message: `holder` names the
    store, `whose` introduces `rule`, and `otherwise` is what the user could use another of.
    """
    version, _, rest = mark.partition(" ")
    place_m, _, stored_rule = rest.partition(" ")
    if not (version.isdecimal() and len(version) < 6):
        raise RoamcastError(f"{holder} does not hold roamcast's state: use another {otherwise}")
    refuse_later(int(version), f"{holder} holds")
    if place_m != str(PLACE_M):
        raise RoamcastError(
            f"{holder} holds places on a grid of {place_m} m, and this release's is {PLACE_M} m: "
            f"use another {otherwise}"
        )
    if rule not in ("", stored_rule):
        raise RoamcastError(
            f"{holder} holds visits found with {stored_rule}, but {whose} {rule}: "
            f"make them agree, or use another {otherwise}"
        )
