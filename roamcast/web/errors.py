"""The error with which a service says that a request should be tried again."""


class Unavailable(Exception):
    """Storage, Kafka or the model failed. Nothing was acknowledged, so trying again is safe."""
