"""The messages, the engine that turns events into forecasts, and the Kafka code that runs it."""
