"""Learning to act in an environment: PPO, SAC, TD3 and DQN."""
