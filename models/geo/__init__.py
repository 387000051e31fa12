"""Distances, grid cells, local time and named places."""
