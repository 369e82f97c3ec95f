"""Predicts a config's run from a record and a cost model, with no model loaded and no torch."""
