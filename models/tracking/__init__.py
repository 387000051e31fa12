"""Checking each event against its user's last one, and finding visits among fixes."""
