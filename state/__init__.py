"""What is remembered, how it is encoded, and where it is stored."""
