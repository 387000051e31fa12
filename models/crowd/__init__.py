"""The crowd: counts of places and moves, summed over all users."""
