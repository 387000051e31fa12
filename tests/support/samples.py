"""One simulated person's fixes, and ways to save or send them."""

from roamcast.simulation import simulate
from roamcast.traces import table
from tests.support import writers

LIFE = next(simulate.lives(1, 5, seed=2))


FIXES = table.with_dates(simulate.fixes_of(LIFE, 300)).select("time", "lat", "lon").to_dicts()


def saved(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


FEEDS = {
    "traccar": writers.traccar(FIXES),
    "owntracks": writers.owntracks(FIXES),
    "overland": [writers.overland(FIXES[:500]), writers.overland(FIXES[500:])],
}
