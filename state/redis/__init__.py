"""The Redis store, in which workers keep their state."""
