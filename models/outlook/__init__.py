"""The outlook: where a user will be at a later time, and when they will next reach each place."""
