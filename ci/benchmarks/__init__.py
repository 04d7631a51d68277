"""Each module with a `main(arguments)` is one benchmark of ci/bench."""
