"""A simulated city, and the traces that its people leave."""
