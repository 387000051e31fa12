"""The state kept for users and the crowd, its encoding, and the Redis and SQLite stores."""
