"""These sizes are fixed throughout the engine."""

BLOCK_TOKENS = 16
MAX_K = 32
MAX_BATCH = 4096
MAX_CHUNK = 65536
GRAPH_ROWS = 512  # A larger pass keeps a GPU busy for longer than its launches take.
LONGEST_AUTO_K = 8
LARGEST_AUTO_TREE = 15
