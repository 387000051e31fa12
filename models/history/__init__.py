"""What is remembered of one user's visits."""
