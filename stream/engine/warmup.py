"""Loading what the engine needs at start-up, so that the first real batch is not delayed."""

from roamcast.models.crowd.crowd import Crowd
from roamcast.models.settings import Settings
from roamcast.models.tracking.loop import screen
from roamcast.models.units import DAY_MS
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.enroute import enroute_host
from roamcast.stream.fleet.personal import outlook_host
from roamcast.stream.messages.decoding import decode


def warm_up(settings: Settings) -> None:
    """Run made-up stays and a trip through an engine, to load Numba's code and the time zones."""
    stay = b'{"user": "%d", "time": %d, "until": %d, "lat": 45, "lon": %d}'
    records = [stay % (n // 4, n * 3600, n * 3600 + 900, n % 2) for n in range(4, 20)]
    records.append(stay % (1, 1800, 2000, 2))  # This one is late, and amends the past.
    records.append(stay % (1, 80_000, 81_000, 0))
    records.append(stay % (1, 2 * 86_400, 2 * 86_400 + 900, 1))  # A new day has roles judged.
    # These fixes make a trip, which the last stay ends.
    fix = b'{"user": "1", "time": %d, "lat": 45, "lon": %g}'
    records += [fix % (2 * 86_400 + 1200 + 180 * n, 1 + n / 100) for n in range(4)]
    records.append(stay % (1, 2 * 86_400 + 2000, 2 * 86_400 + 3000, 1))
    records += [fix % (2 * 86_400 + 3600 + 600 * n, 0) for n in range(3)]  # They return to a cell.
    events = decode(records, 3 * DAY_MS).events
    screen(events.columns)
    engine = Engine(
        settings, Crowd(), enroute=enroute_host(settings), outlook=outlook_host(settings)
    )
    engine.process(events)
    for subject in engine.subjects(engine.users.histories):
        subject.outlook(settings, 3 * DAY_MS)
