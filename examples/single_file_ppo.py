"""PPO on CartPole in one file. The import of `rl` is all that names a framework."""

import gymnasium as gym
import numpy as np

import rlnn_torch as rl  # or rlnn_jax, or rlnn_mlx

ENVS, STEPS, EPOCHS, MINIBATCHES, LEARNING_RATE = 8, 128, 4, 4, 2.5e-3


def train(updates=30):
    """Returns each episode's length."""
    rng, engine = np.random.default_rng(0), rl.ENGINE
    envs = gym.make_vec("CartPole-v1", ENVS)
    agent = rl.ActorCritic(rl.mlp(4, 2, output_gain=0.01), rl.mlp(4, 1, seed=1))
    observation, _ = envs.reset(seed=0)
    ended, running, lengths = np.zeros(ENVS, bool), np.zeros(ENVS), []

    for update in range(updates):
        agent.set_learning_rate(LEARNING_RATE * (1 - update / updates))
        steps = []
        for _ in range(STEPS):
            action = engine.to_numpy(agent.act(engine.from_numpy(observation)).actions)
            following, reward, terminated, truncated, _ = envs.step(action)
            # The step after an episode's end only resets, so the mask leaves it out.
            steps.append(
                (observation, action, following, reward / 10, terminated, truncated, ~ended)
            )
            observation, ended, running = following, terminated | truncated, running + reward
            lengths += running[ended].tolist()
            running[ended] = 0

        columns = (engine.from_numpy(np.concatenate(column)) for column in zip(*steps, strict=True))
        observations, actions, successors, *rest = columns
        rewards, terminated, truncated, mask = (x.reshape(STEPS, ENVS) for x in rest)
        log_probs, _, values = agent.evaluate(observations, actions)
        advantages, returns = rl.gae(
            rewards,
            values.reshape(STEPS, ENVS),
            agent.value(successors).reshape(STEPS, ENVS),
            terminated=terminated,
            truncated=truncated,
            mask=mask,
            axis=0,
        )
        advantages, returns, mask = (
            x.reshape(-1) for x in (rl.whiten(advantages, mask), returns, mask)
        )

        for _ in range(EPOCHS):
            for rows in map(
                engine.from_numpy, np.split(rng.permutation(STEPS * ENVS), MINIBATCHES)
            ):
                batch = (
                    x[rows] for x in (observations, actions, log_probs, advantages, returns, values)
                )
                agent.ppo_step(*batch, mask=mask[rows])
    return lengths


if __name__ == "__main__":
    print(f"Mean length of the last 20 episodes: {np.mean(train()[-20:]):.0f}")
