"""Checks each event against its user's last one, and finds visits among the fixes."""
