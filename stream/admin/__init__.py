"""Exporting and erasing users, and rebuilding lost state."""
