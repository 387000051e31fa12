import fcntl
import os
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from roamcast.state.redis.namespace import RedisNamespace
from tests.support import brokers, servers
from tests.support.deployment import Deployment
from tests.support.helpers import roamcast

# Seeded, so that a failure comes back; and with no deadline, since a first call may compile.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "random", settings.get_profile("seeded"), derandomize=False, print_blob=True
)
settings.load_profile("seeded")


def pytest_configure(config):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # its sums are not repeatable; see test_scorer.py
    for name in list(os.environ):
        if name.startswith("ROAMCAST_") and name not in ("ROAMCAST_DATA", "ROAMCAST_TEST_KAFKA"):
            del os.environ[name]
    # Processes that run tests side by side inherit one broker, since each costs much to start.
    if config.getoption("numprocesses", None) and "not servers" not in config.getoption("markexpr"):
        config.add_cleanup((stack := ExitStack()).close)
        os.environ["ROAMCAST_TEST_KAFKA"] = stack.enter_context(brokers.broker())


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("exhaustive") and not config.getoption("exhaustive"):
            item.add_marker(pytest.mark.skip(reason="It is slow, and runs with --exhaustive."))
        if {"state", "kafka"} & set(item.fixturenames) or item.path.parent.name == "integration":
            item.add_marker(pytest.mark.servers)
    # The longest tests go first, or the other processes would stand idle at the end.
    items.sort(key=lambda item: item.path.name != "test_faults.py")


def pytest_generate_tests(metafunc):
    """A `trace` is a simulated one, and each Parquet file in ROAMCAST_DATA.

    A `long_trace` is for slow tests, which take the real files only under --exhaustive.
    """
    folder = os.environ.get("ROAMCAST_DATA")
    real = sorted(Path(folder).resolve().glob("*.parquet")) if folder else []
    assert real or not folder, f"ROAMCAST_DATA={folder} holds no Parquet file"
    exhaustive = metafunc.config.getoption("exhaustive")
    for name, paths in ("trace", real), ("long_trace", real if exhaustive else []):
        if name in metafunc.fixturenames:
            ids = ["simulated", *(path.stem for path in paths)]
            metafunc.parametrize(name, [None, *paths], ids=ids, indirect=True)


@pytest.fixture
def trace(request, simulated):
    return request.param or simulated


@pytest.fixture
def public_trace():
    """A function that gives the path of a data set in ROAMCAST_DATA, or else skips the test."""

    def path_of(name):
        path = Path(os.environ.get("ROAMCAST_DATA", "")) / f"{name}.parquet"
        return path if path.exists() else pytest.skip(f"ROAMCAST_DATA holds no {path.name}.")

    return path_of


@pytest.fixture
def long_trace(request):
    return request.param or request.getfixturevalue("check_ins")


@pytest.fixture(scope="session")
def made(tmp_path_factory, worker_id):
    """A function that gives the output of a command, which runs once for all test processes."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder if worker_id == "master" else folder.parent

    def output_of(name, *arguments):
        with (folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / name).exists():
                roamcast(*arguments, "--out", folder / name)
        return folder / name

    return output_of


@pytest.fixture(scope="session")
def check_ins(made):
    return made("check-ins.parquet", "simulate", "--users", 80, "--days", 42, "--kind", "checkins")


@pytest.fixture(scope="session")
def simulated(made):
    return made("simulated.parquet", "simulate", "--users", 24, "--days", 10, "--interval-s", 180)


@pytest.fixture(scope="session")
def state():
    with servers.redis_server() as (url, _):
        yield url


@pytest.fixture(scope="session")
def kafka():
    with brokers.broker() as address:
        yield address


@pytest.fixture
def namespace():
    return f"test-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def store(state, namespace):
    return RedisNamespace(state, namespace)


@pytest.fixture
def live(kafka, state, namespace, tmp_path):
    with ExitStack() as stack:
        yield Deployment(kafka, state, namespace, tmp_path, stack)


@pytest.fixture(scope="session")
def town(made):
    return made("town.parquet", "simulate", "--users", 20, "--days", 21, "--kind", "checkins")


@pytest.fixture(scope="session")
def model_folder(made, town):
    """An HGARN that knows the first two thirds of each visitor's time in `town`."""
    return made("model", "hgarn", "train", town, "--epochs", 3, "--hold-out", "stream")


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="every trace with every model and worker count, real installs, and slow Kafka cases",
    )
