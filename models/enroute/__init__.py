"""Forecasts on the way: where a trip that is under way will end, and when."""
