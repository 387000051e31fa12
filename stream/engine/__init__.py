"""The engine that turns events into forecasts, and the classes that connect it to a store."""
