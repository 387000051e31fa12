"""This module names the simulated devices and disorders.

It imports no library, so that the command line can list the names without loading any.
"""

from typing import Literal

Device = Literal[
    "steady",
    "owntracks-ios",
    "owntracks-android",
    "traccar-client",
    "ignition",
    "ignition-heartbeat",
    "noisy",
    "tunnels",
]
Disorder = Literal["offline-2h", "offline-8h", "newest-first", "shuffled", "two-senders"]
