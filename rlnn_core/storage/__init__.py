"""Files that survive a crash: weights and checkpoints."""
