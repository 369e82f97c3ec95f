"""A backend runs a study's work on one kind of engine. `protocol.py` says what each provides."""
