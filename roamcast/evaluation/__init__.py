"""Scoring models side by side: a protocol sets a trial, the judge runs it, metrics sum it up."""
