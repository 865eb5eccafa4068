"""The saved format, atomic writes, scratch files and checkpoints."""
