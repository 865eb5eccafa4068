"""Speed, memory and quality of lvdask compared with its peers: ``python -m benchmarks``."""
