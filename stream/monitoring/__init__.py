"""The metrics, health and live accuracy of a running process."""
