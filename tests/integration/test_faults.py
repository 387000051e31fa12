"""A short run of the fault harness: each fault once, and one pair."""

from tests import faults


def test_a_kill_at_every_step_of_either_commit(model_folder):
    faults.run(faults.KILLS, "stmp-psp", model_folder)


def test_workers_and_servers_that_come_and_go(model_folder):
    faults.run(faults.OTHERS + faults.PAIRS[:1], "adaptive", model_folder)
