"""The memory of a full million-step Atari replay buffer. It needs tests/requirements.txt.

A few episodes of Pong go into it again and again, which is as large as new ones, since a frame is
only matched with its copy's last image. It exits with 1 if the buffer takes over 8 GB.
"""

import sys

import psutil

import rlnn_torch as rl
from rlnn_core.config import apply_recipe

STEPS, MOST_GB = 2000, 8

config = apply_recipe(rl.DQNConfig(), "atari")
agent, process = rl.DQN("ALE/Pong-v5", config), psutil.Process()
rollout = agent.collect(length=STEPS)
before = process.memory_info().rss / 1e9
for _ in range(config.buffer_size // STEPS + 5):
    agent.remember(rollout)
agent.update()
after = process.memory_info().rss / 1e9
print(
    f"{config.buffer_size:,} steps: the buffer {after - before:.2f} GB, the process {after:.2f} GB"
)
sys.exit(after - before > MOST_GB)
