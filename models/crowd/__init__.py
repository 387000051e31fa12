"""What is counted across all users."""
