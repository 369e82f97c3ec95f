"""This backend runs a study on the built-in runtime. No other part of the tuner imports torch."""
