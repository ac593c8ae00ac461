"""The command-line interface. Each command imports its API function when it runs, so that --help is fast."""
