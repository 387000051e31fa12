"""The default model. Small networks score what a user might do next, and learn from every move."""
