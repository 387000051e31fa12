"""Connecting to a single Redis server or to a Redis Cluster."""

from functools import cached_property
from typing import Any

import redis
from redis.exceptions import RedisClusterException

from roamcast.models.errors import RoamcastError

# The Redis client raises these errors when a request fails.
FAILURES = redis.RedisError, RedisClusterException
_TIMEOUTS = {"socket_timeout": 30, "socket_connect_timeout": 5}


class Connection:
    """Connects to the Redis at a URL, and finds out by itself whether that is a cluster."""

    def __init__(self, url: str) -> None:
        self._url = url
        try:
            self._first: Any = redis.Redis.from_url(url, **_TIMEOUTS)
            # The client checks the URL's options only when it makes a connection object.
            self._first.connection_pool.make_connection()
        except ValueError, TypeError, redis.RedisError:
            raise RoamcastError(
                "--state must be a URL such as redis://localhost:6379, with no unknown option"
            ) from None

    @cached_property
    def client(self) -> Any:
        """The Redis client, which is created on first use because Redis may not be up yet."""
        try:
            clustered = self._first.info("cluster").get("cluster_enabled")
        except redis.AuthenticationError:
            raise RoamcastError("Redis wants another password: put it in --state") from None
        return redis.RedisCluster.from_url(self._url, **_TIMEOUTS) if clustered else self._first

    def reconnect(self) -> None:
        """Close the idle connections, which after a failover still lead to the former primary.

        A cluster's client follows a failover by itself.
        """
        self._first.connection_pool.disconnect(inuse_connections=False)

    def refuse_eviction(self) -> None:
        """Raise `RoamcastError` if a primary's memory policy could evict roamcast's keys.

        The `volatile` policies are harmless, because only the change log has a time to live.
        """
        client = self.client
        nodes = (
            [client]
            if client is self._first
            else map(client.get_redis_connection, client.get_primaries())
        )
        for node in nodes:
            policy = node.info("memory").get("maxmemory_policy", "")
            if policy.startswith("allkeys"):
                raise RoamcastError(
                    f"Redis may evict state ({policy}): set its maxmemory-policy to noeviction"
                )
