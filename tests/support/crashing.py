"""The real worker, made to kill itself at a step of its commit. The fault harness forks it."""

import inspect
import os
import signal
import sys
from importlib import import_module

from roamcast import cli
from roamcast.models.settings import Settings
from roamcast.state.redis.partition import PartitionStore
from roamcast.stream.engine.warmup import warm_up
from roamcast.stream.kafka.sending import Sender
from tests.support.servers import STEPS

# Loaded once, before the forks.
for module in "stream.worker.app", "stream.hgarn.job", "web.cluster_service", "web.server":
    import_module(f"roamcast.{module}")
warm_up(Settings())


def work(arguments, log, armed):
    """`armed.value` is the number of the step to die at, or -1."""

    def reach(step):
        if step and armed.value == STEPS.index(step):
            os.kill(os.getpid(), signal.SIGKILL)

    def trap(owner, name, before=None, after=None, only=lambda *_: True):
        original = getattr(owner, name)

        def trapped(*given, **named):
            reach(only(*given) and before)
            result = original(*given, **named)
            reach(only(*given) and after)
            return result

        async def trapped_async(*given):
            await original(*given)
            reach(after)

        setattr(owner, name, trapped_async if inspect.iscoroutinefunction(original) else trapped)

    trap(PartitionStore, "claim", after="claimed")
    trap(PartitionStore, "commit", "computed", "committed", lambda _, commit: commit.outbox)
    trap(Sender, "_send_queue", after="partly sent")
    trap(PartitionStore, "clear_outbox", "sent", "trimmed")
    with open(log, "w") as file:  # noqa: PTH123
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.argv = ["roamcast", *arguments]
    cli.main()
