"""State in Redis, for the workers."""
