"""Memory reinforcement learning: its reward, its layers, and the parts of its trainer."""
