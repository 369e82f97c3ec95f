"""This package runs any backend's workers on a Ray cluster. Ray is imported only when asked for."""
