"""The plan as frozen data, and its TOML file. Knows no database."""
