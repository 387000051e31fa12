"""The default model, whose small networks score a user's next move and learn from each one."""
