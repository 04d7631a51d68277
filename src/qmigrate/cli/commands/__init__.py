"""One module per command. Each imports its logic late, so that --help stays quick."""
