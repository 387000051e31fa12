"""The worker process, which reads a topic, commits to Redis and publishes the results."""
