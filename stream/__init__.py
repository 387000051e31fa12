"""Messages, the engine, and the Kafka shells around it."""
