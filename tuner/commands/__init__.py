"""One module for each subcommand of `tuner`."""
