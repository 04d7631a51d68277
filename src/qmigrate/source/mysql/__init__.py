"""MySQL 8 as a source."""
