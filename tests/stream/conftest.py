import pytest

from tests.support.in_memory import InMemoryKafka, ManualClock


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def topic(clock):
    return InMemoryKafka(clock)
