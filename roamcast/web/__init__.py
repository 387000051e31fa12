"""The HTTP API and the live map, which `serve` and workers both offer."""
