"""Is speculation still paying off? Reads any engine's metrics into one vocabulary, and judges."""
