"""Pure translation of a catalog into a plan and its findings."""
