"""Reading SQL: catalog, snapshot, change feed and fence, with a package per engine."""
