"""One user's made-up trace, as each format would hold it.

A writer takes rows of `time`, `lat`, `lon` and perhaps `until`, `place` and `category`, and gives
files by name. The user is always `007`.
"""

import gzip
import io
import json
import zipfile
from datetime import timedelta, timezone

import polars as pl
import shapely


def iso(time, hours=0):
    return time.astimezone(timezone(timedelta(hours=hours))).isoformat().replace("+00:00", "Z")


def seconds(row, field="time"):
    return int(row[field].timestamp())


def e7(row):
    return {"latitudeE7": round(row["lat"] * 1e7), "longitudeE7": round(row["lon"] * 1e7)}


def text(header, line, rows):
    return header + "".join(line(row) + "\n" for row in rows)


def json_lines(messages):
    return "".join(json.dumps(message) + "\n" for message in messages)


def plain(row):
    return {"user": "007", **{k: iso(v) if k in ("time", "until") else v for k, v in row.items()}}


def csv(rows):
    return pl.DataFrame(list(map(plain, rows))).write_csv()


def parquet(frame):
    frame.write_parquet(file := io.BytesIO())
    return file.getvalue()


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def feature(row, **properties):
    point = {"type": "Point", "coordinates": [row["lon"], row["lat"]]}
    return {"type": "Feature", "geometry": point, "properties": properties}


def collection(features):
    return json.dumps({"type": "FeatureCollection", "features": features})


def geolife(rows):
    header = "Geolife trajectory\nWGS 84\nAltitude is in Feet\nReserved 3\n0,2,255,A,0,0,2,1\n0\n"
    line = "{lat},{lon},0,-777,45000.5,{time:%Y-%m-%d,%H:%M:%S}\r".format_map
    halves = {"a": rows[:100], "b": rows[100:]}
    files = {f"Data/007/Trajectory/{k}.plt": text(header, line, v) for k, v in halves.items()}
    return files | {"Data/007/labels.txt": "Start Time\tEnd Time\tTransportation Mode\n"}


def gpx(rows):
    point = '<trkpt lat="{lat}" lon="{lon}"><ele>3</ele><time>{time}</time></trkpt>'
    start = (
        '<?xml version="1.0"?><gpx xmlns="http://www.topografix.com/GPX/1/1">'
        "<metadata><time>2020-01-01T00:00:00Z</time></metadata>"
        '<wpt lat="1" lon="1"><time>2020-01-01T00:00:00Z</time></wpt><trk><trkseg/><trkseg>'
    )
    return {"007.gpx": text(start, point.format_map, map(plain, rows)) + "</trkseg></trk></gpx>"}


def owntracks(rows, **more):
    located = [
        {"_type": "location", "tst": seconds(r), "lat": r["lat"], "lon": r["lon"], "tid": "ab"}
        for r in rows
    ]
    return [{"_type": "lwt", "tst": 1}, *(message | more for message in located)]


def traccar(rows):
    def message(row, valid=True):
        position = {"id": 0, "deviceId": 3, "fixTime": f"{row['time']:%Y-%m-%dT%H:%M:%S}.000+0000"}
        position |= {"valid": valid, "latitude": row["lat"], "longitude": row["lon"]}
        position |= {"deviceTime": "2020-01-01T00:00:00.000+0000", "accuracy": 0.0}
        return {"position": position, "device": {"id": 3, "uniqueId": "007"}}

    return [message(rows[0] | {"lat": 1}, valid=False), *map(message, rows)]


def overland(rows, **more):
    fixes = [feature(r, timestamp=iso(r["time"], -7), horizontal_accuracy=-1, **more) for r in rows]
    action = {"type": "Feature", "properties": {"action": "paused_location_updates"}}
    return {"locations": [action, feature(rows[0] | {"lat": 1}, type="trip"), *fixes[::-1]]}


def android_paths(rows):
    def where(row):
        return f"{row['lat']}°, {row['lon']}°"

    path = [{"point": where(row), "time": iso(row["time"], 1)} for row in rows[:200]]
    signals = [{"position": {"LatLng": where(r), "timestamp": iso(r["time"])}} for r in rows[100:]]
    return {"semanticSegments": [{"timelinePath": path}], "rawSignals": [{"wifi": {}}, *signals]}


def ios_paths(rows):
    start = rows[0]["time"]
    path = [
        {
            "point": f"geo:{row['lat']},{row['lon']}",
            "durationMinutesOffsetFromStartTime": str((row["time"] - start) / timedelta(minutes=1)),
        }
        for row in rows
    ]
    return [{"startTime": iso(start, 1), "timelinePath": path}]


def geoparquet(rows):
    frame = pl.DataFrame(rows)
    points = shapely.to_wkb(shapely.points(frame["lon"], frame["lat"])).tolist()
    return parquet(frame.select(traj_id=pl.lit("007"), t="time", geometry=pl.Series(points)))


def line_string(rows):
    line = {"type": "LineString", "coordinates": [[row["lon"], row["lat"], 3] for row in rows]}
    times = {"coordTimes": [iso(row["time"]) for row in rows]}
    return collection([{"type": "Feature", "geometry": line, "properties": times}])


FIXES = {
    "tsv": lambda rows: {"a.tsv": csv(rows).replace(",", "\t")},
    "json lines": lambda rows: {"a.jsonl": json_lines(map(plain, rows))},
    "json": lambda rows: {"a.json": json.dumps(list(map(plain, rows)), indent=2)},
    "json, wrapped": lambda rows: {"a.json": json.dumps({"data": list(map(plain, rows))})},
    "parquet": lambda rows: {"007.parquet": parquet(pl.DataFrame(rows))},
    "gzip": lambda rows: {"a.csv.gz": gzip.compress(csv(rows).encode("utf-16"))},
    "zip": lambda rows: {"a.zip": zipped(geolife(rows) | {"__MACOSX/._a": "\0", "a.pdf": "%PDF"})},
    "trackintel": lambda rows: {
        "a.csv": text(
            "id;user_id;tracked_at;latitude;longitude;elevation\n",
            "1;007;{time};{lat};{lon};3".format_map,
            rows,
        )
    },
    "scikit-mobility": lambda rows: {
        "a.csv": text(
            "lat,lng,datetime,uid,tid\n", "{lat},{lon},{time:%F %T},007,1".format_map, rows
        )
    },
    "movingpandas": lambda rows: {
        "a.csv": text(
            "t,trajectory_id,geometry\n", "{time},007,POINT ({lon} {lat})".format_map, rows
        )
    },
    "geoparquet": lambda rows: {"a.parquet": geoparquet(rows)},
    "traccar table": lambda rows: {
        "a.csv": text(
            "id,deviceId,serverTime,fixTime,latitude,longitude\n",
            "0,007,2020-01-01,{time},{lat},{lon}".format_map,
            rows,
        )
    },
    "geolife": geolife,
    "cabspotting": lambda rows: {
        "new_007.txt": text("", lambda r: f"{r['lat']} {r['lon']} 0 {seconds(r)}", rows[::-1]),
        "_cabs.txt": '<cab id="007" updates="1"/>',
    },
    "studentlife": lambda rows: {
        "gps_007.csv": text(
            "time,provider,network_type,accuracy,latitude,longitude,travelstate\n",
            lambda r: f"{seconds(r)},gps,,,{r['lat']},{r['lon']},moving,",
            rows,
        )
    },
    "gpx": gpx,
    "geojson": lambda rows: {
        "007.geojson": collection([feature(r, time=iso(r["time"])) for r in rows])
    },
    "geojson line": lambda rows: {"007.geojson": line_string(rows)},
    "owntracks": lambda rows: {"a.json": json_lines(owntracks(rows, topic="owntracks/007"))},
    "recorder": lambda rows: {
        "007.rec": text(
            "", lambda m: f"2020-01-01T00:00:00Z\t*     \t{json.dumps(m)}", owntracks(rows)
        )
    },
    "traccar": lambda rows: {"a.jsonl": json_lines(traccar(rows))},
    "overland": lambda rows: {"007.json": json.dumps(overland(rows, device_id=""))},
    "google records": lambda rows: {
        "007.json": json.dumps(
            {
                "locations": [
                    e7(r) | {"timestampMs": f"{seconds(r)}000", "deviceTag": 1} for r in rows
                ]
            }
        )
    },
    "android paths": lambda rows: {"007.json": json.dumps(android_paths(rows), ensure_ascii=False)},
    "ios paths": lambda rows: {"007.json": json.dumps(ios_paths(rows))},
}


def semantic(rows):
    def visit(row):
        duration = {
            "startTimestamp": iso(row["time"]),
            "endTimestampMs": f"{seconds(row, 'until')}000",
        }
        return {"placeVisit": {"location": e7(row), "duration": duration}}

    def month(rows):
        return json.dumps({"timelineObjects": [{"activitySegment": {}}, *map(visit, rows)]})

    return {"007/2023/2023_MAY.json": month(rows[:3]), "007/2024/2024_MAY.json": month(rows[3:])}


def segments(rows, where):
    def segment(row, level=0):
        visit = {"hierarchyLevel": level, "topCandidate": {"placeLocation": where(row)}}
        return {"startTime": iso(row["time"], 1), "endTime": iso(row["until"], 1), "visit": visit}

    path = {"timelinePath": [{"point": "1°, 1°", "time": iso(rows[1]["time"])}]}
    return [*map(segment, rows), path, segment(rows[2] | {"lat": 1}, "1")]


STAYS = {
    "trackintel": lambda rows: {
        "a.csv": text(
            "id,user_id,started_at,finished_at,geom\n",
            "1,007,{time},{until},POINT ({lon} {lat})".format_map,
            rows,
        )
    },
    "scikit-mobility": lambda rows: {
        "a.csv": text(
            "uid,lat,lng,datetime,leaving_datetime\n",
            "007,{lat},{lon},{time},{until}".format_map,
            rows,
        )
    },
    "google semantic": semantic,
    "android": lambda rows: {
        "007.json": json.dumps(
            {"semanticSegments": segments(rows, lambda r: {"latLng": f"{r['lat']}°, {r['lon']}°"})}
        )
    },
    "ios": lambda rows: {"007.json": json.dumps(segments(rows, "geo:{lat},{lon}".format_map))},
}

_CHECK_IN = "007\t{place}\tc1\t{category}\t{lat}\t{lon}\t60\t{time:%a %b %d %H:%M:%S +0000 %Y}"
CHECK_INS = {
    "foursquare": lambda rows: {"a.txt": text("", _CHECK_IN.format_map, rows).encode("latin-1")},
    "foursquare csv": lambda rows: {
        "a.csv": text(
            "userId,venueId,venueCategoryId,venueCategory,latitude,longitude,timezoneOffset,"
            "utcTimestamp\n",
            _CHECK_IN.replace("\t", ",").format_map,
            rows,
        )
    },
    "geojson": lambda rows: {"a.geojson": collection([feature(r, **plain(r)) for r in rows])},
}
