"""Reaching a Kafka cluster, and reading and writing a namespace's topics."""
