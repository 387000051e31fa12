"""The formats of stored state. Each one that has been released is frozen in a module here.

`state/codec.py` defines the current format, and `state/migrations.py` converts older values.
"""

FORMAT = 2
