"""The events that come in and the records that go out, and their JSON."""
