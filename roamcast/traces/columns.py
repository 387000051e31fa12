"""This module works out from their names which columns of a table hold which event fields."""

import re
from collections.abc import Iterable, Mapping, Sequence

from roamcast.models.errors import RoamcastError

# These are the column names known for each field, best first, in the form that `tidy` returns.
NAMES = {
    "user": "user userid uid username person personid participant participantid subject "
    "subjectid individuallocalidentifier uniqueid deviceid device devicename imei vehicle "
    "vehicleid taxiid driverid mmsi trajectoryid trajid tid",
    "time": "time fixtime trackedat startedat timestamp utctimestamp datetime timestampms "
    "timestamputc datetimeutc timeutc utctime starttime start recordedat devicetime tst ts t "
    "epoch unixtime basedatetime",
    "date": "date dateutc utcdate startdate",
    "until_date": "enddate",
    "am_pm": "ampm",
    "north_south": "ns latdir latitudedir lathemisphere latref",
    "east_west": "ew londir lngdir longitudedir lonhemisphere lonref",
    "lat": "lat latitude locationlat gpslat gpslatitude latitudee7 late7 y",
    "lon": "lon longitude lng long locationlon locationlng locationlong gpslon gpslongitude "
    "longitudee7 lone7 lnge7 x",
    "geometry": "geometry geom wkt",
    "accuracy_m": "accuracym accuracy horizontalaccuracy acc",
    "utc_offset_min": "utcoffsetmin timezoneoffset",
    "place": "place placeid venueid poiid",
    "category": "category venuecategory venuecategoryname venuecategoryid",
    "until": "until finishedat leavingdatetime endtime end",
}
# These names count for a field only if the table also has the other field given. For example,
# `location_id` is a place in a table of stays, but only a row number in a table of fixes.
_BESIDE = {"place": ("until", ["locationid"]), "time": ("date", ["hour", "clock", "timeofday"])}
# Accuracy goes by too many names to list. A vertical accuracy, or that of a speed, does not match.
_ACCURACY = re.compile(
    r"(gps|gnss|loc|location|pos|position|coords?|fix|h|hor|horiz|horizontal)*acc(uracy)?"
    r"(horizontal)?(in)?(m|meters|metres)?"
)
_UNIT = r"\s*[(\[](m|metres|meters|deg|degrees|°|utc|wgs ?84)[)\]]"
_LIKE_AN_ID = r"(?i)(id|name|no|nr|number|plate|user|person|vehicle|device|driver|truck|van|car)$"
_ONLY_ENDS_LIKE_ONE = r"(valid|grid|hybrid|centroid|humid|liquid|fluid|paid|^b?ssid)$"


def tidy(name: str) -> str:
    """Return a column name in lower case, without punctuation, spaces or a bracketed unit."""
    return re.sub(r"[\W_]", "", re.sub(_UNIT, "", name.lower()))


def count_known(names: Iterable[str], chosen: Mapping[str, str]) -> int:
    """Count the names that are known or `chosen` column names, as a sign that they are a header."""
    known = {name for names in NAMES.values() for name in names.split()}
    return len(set(map(tidy, names)) & (known | set(map(tidy, chosen.values()))) - {""})


def match(names: Sequence[str], chosen: Mapping[str, str], where: object) -> dict[str, str]:
    """Return a mapping from each field that was found to the name of its column.

    `chosen` holds the caller's choices, which come first. A choice of "" leaves the field without
    a column. Raises `RoamcastError`, naming the input `where`, if two columns match equally well.
    """
    found = {}
    for field, wanted in chosen.items():
        if wanted and (name := wanted if wanted in names else _first(names, [tidy(wanted)], where)):
            found[field] = name
    free = [name for name in names if name not in found.values() and not name.startswith("#")]
    for field in NAMES:
        if field not in chosen and (name := _first(free, NAMES[field].split(), where)):
            found[field] = name
    for field, (other, wanted_names) in _BESIDE.items():
        is_open = other in found and field not in found and field not in chosen
        if is_open and (name := _first(free, wanted_names, where)):
            found[field] = name
    if "accuracy_m" not in found | dict(chosen) and (
        name := next((name for name in free if _ACCURACY.fullmatch(tidy(name))), None)
    ):
        found["accuracy_m"] = name
    if tidy(found.get("time", "")) == "fixtime" and (name := _first(free, ["valid"], where)):
        found["valid"] = name  # Traccar's exports mark invalid fixes in this column.
    return found


def missing(found: Mapping[str, str]) -> list[str]:
    """Return which of the time, latitude and longitude the columns that were found do not give."""
    stand_ins = {"time": "date", "lat": "geometry", "lon": "geometry"}
    return [field for field, other in stand_ins.items() if not found.keys() & {field, other}]


def is_like_an_id(name: str) -> bool:
    """Return whether a column's name suggests that it identifies a person, device or vehicle.

    A column that has only a number for a name could be anything, so it counts.
    """
    name = tidy(name)
    return name.isdigit() or bool(
        re.search(_LIKE_AN_ID, name) and not re.search(_ONLY_ENDS_LIKE_ONE, name)
    )


def listed(names: Iterable[str]) -> str:
    """Join column names for an error message, leaving out internal and unprintable parts."""
    shown = ", ".join(name.rstrip("\0") for name in names if name and name[0] not in "#\0")
    return "".join(c if c.isprintable() else " " for c in shown)[:200] or "none"


def _first(names: Sequence[str], wanted_names: Sequence[str], where: object) -> str | None:
    """Return the column that matches the earliest of `wanted_names`, or None if none does."""
    tidied = list(map(tidy, names))
    for wanted in wanted_names:
        alike = [name for name, each in zip(names, tidied, strict=True) if each == wanted]
        plain = [name for name in alike if name[0].isalpha()] or alike  # Prefer `time` to `_time`.
        if len(plain) > 1:
            raise RoamcastError(
                f"{where}: two columns are named {wanted}: rename one, or pass --column"
            )
        if plain:
            return plain[0]
    return None
