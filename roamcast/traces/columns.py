"""Which of a table's columns hold which fields."""

import re
from collections.abc import Iterable, Mapping, Sequence

from roamcast.models.errors import RoamcastError

# Best first, and as `tidy` leaves them.
NAMES = {
    "user": "user userid uid username person personid participant participantid subject "
    "subjectid individuallocalidentifier uniqueid deviceid device devicename imei vehicle "
    "vehicleid taxiid driverid mmsi trajectoryid trajid tid",
    "time": "time fixtime trackedat startedat timestamp utctimestamp datetime timestampms "
    "timestamputc datetimeutc timeutc utctime starttime start recordedat devicetime tst ts t "
    "epoch unixtime",
    "date": "date dateutc utcdate startdate",
    "until_date": "enddate",
    "am_pm": "ampm",
    "north_south": "ns latdir latitudedir lathemisphere latref",
    "east_west": "ew londir lngdir longitudedir lonhemisphere lonref",
    "lat": "lat latitude locationlat gpslat gpslatitude y",
    "lon": "lon longitude lng long locationlon locationlng locationlong gpslon gpslongitude x",
    "geometry": "geometry geom wkt",
    "accuracy_m": "accuracym accuracy horizontalaccuracy acc",
    "utc_offset_min": "utcoffsetmin timezoneoffset",
    "place": "place placeid venueid poiid",
    "category": "category venuecategory venuecategoryname venuecategoryid",
    "until": "until finishedat leavingdatetime endtime end",
}
# These count only beside another: in a table of fixes, `location_id` is a row's own number.
_BESIDE = {"place": ("until", ["locationid"]), "time": ("date", ["hour", "clock", "timeofday"])}
_UNIT = r"\s*[(\[](m|metres|meters|deg|degrees|°|utc|wgs ?84)[)\]]"
_LIKE_AN_ID = r"(?i)(id|name|no|nr|number|plate|user|person|vehicle|device|driver|truck|van|car)$"


def tidy(name: str) -> str:
    return re.sub(r"[\W_]", "", re.sub(_UNIT, "", name.lower()))


def count_known(names: Iterable[str], chosen: Mapping[str, str]) -> int:
    """How much a line looks like a header."""
    known = {name for names in NAMES.values() for name in names.split()}
    return len(set(map(tidy, names)) & (known | set(map(tidy, chosen.values()))) - {""})


def match(names: Sequence[str], chosen: Mapping[str, str], where: object) -> dict[str, str]:
    """By field, the name of its column. `chosen` has the user's word, where "" is no column."""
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
    if tidy(found.get("time", "")) == "fixtime" and (name := _first(free, ["valid"], where)):
        found["valid"] = name  # Traccar's
    return found


def is_like_an_id(name: str) -> bool:
    return bool(re.search(_LIKE_AN_ID, tidy(name)))


def listed(names: Iterable[str]) -> str:
    shown = ", ".join(name.rstrip("\0") for name in names if name and name[0] not in "#\0")
    return "".join(c if c.isprintable() else " " for c in shown)[:200] or "none"


def _first(names: Sequence[str], wanted_names: Sequence[str], where: object) -> str | None:
    tidied = list(map(tidy, names))
    for wanted in wanted_names:
        alike = [name for name, each in zip(names, tidied, strict=True) if each == wanted]
        plain = [name for name in alike if name[0].isalpha()] or alike  # `time` before `_time`
        if len(plain) > 1:
            raise RoamcastError(
                f"{where}: two columns are named {wanted}: rename one, or pass --column"
            )
        if plain:
            return plain[0]
    return None
