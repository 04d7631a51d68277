"""Moving rows and ownership: copy, compare, follow, cutover and rollback."""
