"""Records on their way out, in the form that is committed until the broker has them."""

from typing import Literal, TypeAlias

import msgspec

Topic: TypeAlias = Literal["locations", "predictions", "visits", "rejected"]


class Outgoing(msgspec.Struct, array_like=True, gc=False):
    topic: Topic
    key: bytes | None
    value: bytes
    partition: int | None = None  # by default, the key decides
    timestamp_ms: int | None = None  # by default, the time of sending
    headers: tuple[tuple[str, bytes], ...] = ()


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(list[Outgoing]).decode
