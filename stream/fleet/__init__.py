"""Answers with a horizon: one user's outlook, and its sums over all users."""
