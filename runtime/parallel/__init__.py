"""Tensor parallelism: the target in shards, one to a process. Only the driver schedules."""
