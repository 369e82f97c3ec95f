"""The tuner finds, proves and exports the best speculative decoding config."""

__version__ = "0.1.0"
