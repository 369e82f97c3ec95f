"""This backend runs a study on another engine, through that engine's own file and API."""
