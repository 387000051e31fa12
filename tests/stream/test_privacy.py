"""Export, forget and expiry, and what a rebuild makes of them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import orjson
import polars as pl
import pytest

from roamcast.models.crowd.crowd import MIN_GUESTS, Crowd
from roamcast.models.history import history as limits
from roamcast.models.settings import Settings
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.redis.partition import CHANGE_LOG_S, Fenced, ResumeRequired
from roamcast.state.store import Commit, digest
from roamcast.stream.admin import erasure
from roamcast.stream.admin.export import export
from roamcast.stream.admin.rebuild import rebuild
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.markers import marker
from roamcast.stream.kafka.records import FORWARDED, NO_EVENTS, OutgoingRecord
from roamcast.stream.kafka.sending import sender
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker.locations_job import LocationsJob
from tests.support import servers
from tests.support.deployment import Deployment, contents
from tests.support.helpers import CAFE, NOW_MS, days_of, event, records, roamcast
from tests.support.in_memory import ManualClock
from tests.support.neighbourhood import neighbourhood
from tests.support.partitions import opened, take
from tests.support.servers import wait_until


def holds(store, text):
    return text.encode() in repr(contents(store)).encode()


def forget(store, user):
    return erasure.forget(store, user, lambda: NOW_MS)


def test_a_forgotten_user_leaves_the_state_of_one_who_never_came(state, namespace):
    store, without = (RedisNamespace(state, f"{namespace}-{i}") for i in range(2))
    others = days_of("b") + days_of("cc")
    take(opened(without), others)
    partition = opened(store)
    take(partition, others)
    partition.apply(records([*days_of("secret"), event(0, user="secret")], partition.stored.offset))
    opened(store, 1).apply(records([event(9000, user="secret")]))  # a stray, in another's outbox
    held = export(store, "secret")
    assert [place["place"] for place in held["history"]["places"]] == ["home of secret", "cafe"]
    assert {message["topic"] for message in held["unsent"]} == {
        *("predictions", "visits", "rejected", "locations")
    }
    assert holds(store, "secret")

    forget(store, "secret")
    assert not holds(store, "secret") and export(store, "secret") is None
    ours, theirs = (s.partition(0).share()[0] for s in (store, without))
    assert (ours.totals, ours.places) == (theirs.totals, theirs.places)
    assert export(store, "b") == export(without, "b") is not None
    with pytest.raises(Fenced):
        partition.stored.heartbeat()


def test_nothing_is_left_of_places_that_are_older_than_the_history(store):
    take(opened(store), days_of("b"))
    before = store.partition(0).share()[0]
    trail = [
        event(60 * i, i % 30 * 300, 9000 + i // 30 * 300, user="secret", place=f"secret {i % 900}")
        for i in range(2 * limits.KEPT_VISITS)
    ]
    take(opened(store), trail + days_of("secret", 999))
    forget(store, "secret")
    assert store.partition(0).share()[0] == before and not holds(store, "secret")


def test_a_place_goes_whole_with_its_last_visitor(store):
    take(opened(store), [event(0, user=user, **CAFE) for user in "abcd"])
    assert store.partition(0).share()[0].latest_ms
    for user in "abcd":
        forget(store, user)
    assert contents(store, "{0}:*").keys() == {
        f"{{0}}:{name}" for name in ("meta", "journal", "feed", "to_mark")
    }
    assert 0 < store.client.ttl(f"{store.namespace}:{{0}}:feed") <= CHANGE_LOG_S


def test_an_erased_guest_no_longer_makes_a_place_public(store):
    def is_public():
        (crowd := Crowd()).absorb(store.partition(0).share()[0])
        return "cafe" in {name for name, *_ in crowd.public_spots}

    take(opened(store), events := neighbourhood("check-ins", days=6))
    guests = list(dict.fromkeys(each["user"] for each in events if each["place"] == "cafe"))
    for user in guests[MIN_GUESTS - 1 :]:
        assert is_public()
        forget(store, user)
    assert not is_public()


def test_workers_erase_and_expire_users_and_keep_their_claims_and_their_crowd(store):
    def forget_while_they_work(user):
        with ThreadPoolExecutor(1) as pool:
            done = pool.submit(forget, store, user)
            wait_until(lambda: work() or done.done(), "the erasure")
            done.result()
        work()
        work()

    def work():
        for job, claim in zip(jobs, claims, strict=True):
            claim.stored.heartbeat()
            job.run_periodic_tasks()

    def places():
        return [{name for name, *_ in job.replica.crowd.spots if name} for job in jobs]

    jobs = [LocationsJob(Settings("markov"), store, 3600, clock=ManualClock()) for _ in range(2)]
    claims = [job.claim([n])[n] for n, job in enumerate(jobs)]
    jobs[0].apply({0: records(days_of("secret") + days_of("b"))}, Monitor())
    claims[0].mark_sent()
    hgarn = store.hgarn.claim(0)
    work()  # Until its first heartbeat, a partition counts as having no worker.
    forget_while_they_work("unknown")
    hgarn.heartbeat()
    assert places() == [{"cafe", "home of b", "home of secret"}] * 2

    forget_while_they_work("secret")
    assert places() == [{"cafe", "home of b"}] * 2 and not holds(store, "secret")
    assert [record.key for record in claims[1].unsent] == [digest("unknown"), digest("secret")]
    jobs[0].apply({0: records(days_of("secret"), claims[0].stored.offset)}, Monitor())
    assert export(store, "secret") is None

    work()
    jobs[0].clock.elapsed_s += 7200
    work()
    assert places() == [set()] * 2 and export(store, "b") is None


def test_a_backlog_does_not_bring_a_user_back_and_a_new_event_starts_them_afresh(store):
    take(opened(store), days_of("secret"))
    forget(store, "secret")
    partition = opened(store)
    later = event(0, user="secret", place="a") | {"time": NOW_MS + 1}
    retried = records([*days_of("secret")[:5], later], partition.stored.offset)
    for record in retried:
        record.timestamp += 1000
    summary = partition.apply(retried).summary
    assert (summary.rejections, summary.visits) == ({"forgotten": 5}, 1)
    backlog = records(days_of("secret", 20), partition.stored.offset)
    assert partition.apply(backlog).summary.rejections == {"forgotten": 6}
    assert export(store, "secret")["history"]["n_visits"] == 1


def test_the_topic_remembers_a_forgetting_that_redis_has_lost(store):
    job = LocationsJob(Settings("markov"), store)
    job.claim([0])
    store.hgarn.claim(0).commit(Commit(0, histories={"secret": b"memory"}))
    job.apply({0: records(days_of("secret"))}, Monitor())
    written, (record,) = marker(digest("secret"), NOW_MS, 0), records([NO_EVENTS], 6)
    record.key, record.headers = written.key, written.headers
    store.disown(["secret"])  # as a worker that died on the way would have left it
    with pytest.raises(ResumeRequired):
        job.apply({0: [record]}, Monitor())
    job.claim([0])
    job.apply({0: [record]}, Monitor())
    assert not holds(store, "secret")


def test_a_rebuild_keeps_the_owners_of_strays_and_not_of_the_forgotten(kafka, store):
    def stray(user):
        value = orjson.dumps(event(0, user=user))
        return OutgoingRecord("locations", user.encode(), value, 1, headers=((FORWARDED, b""),))

    async def rebuilt():
        async with sender(cluster := Cluster(kafka, store.namespace, 2)) as sending:
            await sending.send([stray("b"), stray("secret"), marker(digest("secret"), NOW_MS, 0)])
        return await rebuild(cluster, store, Settings())

    assert asyncio.run(rebuilt()) == 3
    assert store.owned(["b", "secret"]) == {1: ["b"]}


def test_while_workers_run_and_after_redis_is_emptied(kafka, namespace, tmp_path, model_folder):
    def command(*arguments, **options):
        return roamcast(*arguments, "--state", state, "--namespace", namespace, **options)

    with ExitStack() as stack:
        state, _ = stack.enter_context(servers.redis_server())
        store = RedisNamespace(state, namespace)
        live = Deployment(kafka, state, namespace, tmp_path, stack)
        workers = [live.worker(), live.worker(hgarn=model_folder)]
        live.send(pl.DataFrame(days_of("secret") + days_of("b")), "--partitions", 2)
        live.wait_for(12, ":hgarn")
        (held,) = map(orjson.loads, command("export", "secret").lines)
        assert len(held["history"]["visits"]) == len(held["hgarn"][0]["answered"]) == 6

        assert "What remains" in command("forget", "secret").said
        assert not holds(store, "secret")
        assert "holds nothing" in command("export", "secret", fails=True).said
        live.send(pl.DataFrame(days_of("b", 6)))
        live.wait_for(18, ":hgarn")
        live.wait_for(18 + len(store.partitions()))
        assert "lost nothing" in command("rebuild", "--kafka", kafka, fails=True).said
        before, published = export(store, "b")["history"], len(live.raw("predictions"))

        store.client.flushall()
        for worker in *workers, live.worker():
            assert worker.process.wait(60) and "roamcast rebuild" in worker.log.read_text()
        assert not store.client.keys()
        command("rebuild", "--kafka", kafka)
        workers = [live.worker(), live.worker(hgarn=model_folder)]
        live.wait_for(18 + 2)
        live.wait_for(18, ":hgarn")
        assert not holds(store, "secret") and export(store, "b")["history"] == before
        assert len(live.raw("predictions")) == published == 36
        assert not [path for path in tmp_path.iterdir() if path.is_dir()]
        for log in tmp_path.glob("*.log"):
            assert (
                "45.7" not in log.read_text().replace(":45.7", "")
                and "secret" not in log.read_text()
            )


def test_a_worker_expires_users_if_it_is_told_to(live):
    store = RedisNamespace(live.state, live.namespace)
    live.send(pl.DataFrame(days_of("secret")), "--partitions", 1)
    worker = live.worker("--expire-days", 1 / 86_400)
    wait_until(lambda: "1 idle users have expired" in worker.log.read_text(), "the expiry")
    assert len(live.raw("predictions")) == 6 and not holds(store, "secret")


def test_an_event_that_comes_while_its_user_is_being_erased_does_not_survive(store):
    job = LocationsJob(Settings("markov"), store, clock=ManualClock())
    claims = job.claim([0, 1])
    take(claims[0], days_of("secret"))
    for claim in claims.values():
        claim.stored.heartbeat()
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(erasure.forget, store, "secret", job.clock.now_ms)
        wait_until(claims[1].stored.requests.to_erase, "the requests")
        claims[0].carry_out_requests()
        job.clock.elapsed_s += 1
        assert not take(claims[0], [event(0, user="secret", place="a") | {"time": NOW_MS + 500}])
        claims[1].carry_out_requests()
        assert done.result() == NOW_MS + 1000
    assert not holds(store, "secret")
