"""This package keeps a study on disk: its folder, its database, its progress and its result."""
