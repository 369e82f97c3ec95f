"""Everything that the tuner does on the built-in runtime. Only this package imports torch."""
