"""This package scores models side by side on recorded traces, for `roamcast evaluate`.

A protocol turns events into a `Trial`, which says which moves are scored. `runner` replays the
trial and sets each forecast beside its outcome, and `metrics` sums those rows up. `results` joins
these steps, and `text` and `report` present the figures.
"""
