"""Traces: read from files, or simulated."""
