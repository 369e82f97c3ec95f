"""Each subcommand of `tuner` has a module here."""
