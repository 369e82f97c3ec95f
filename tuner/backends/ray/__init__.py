"""Studies on a Ray cluster. Ray is an extra, so it is imported only when asked for."""
