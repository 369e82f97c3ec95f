"""This package is one `tuner run`. Start reading at `pipeline.py`."""
