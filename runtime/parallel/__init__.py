"""Tensor parallelism splits the target into shards, one to a process. Only the driver schedules."""
