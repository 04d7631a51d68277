"""The queue on MongoDB."""
