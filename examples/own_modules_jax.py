"""Your own `flax.nnx.Module` in each learner."""

import jax.numpy as jnp
from flax import nnx

import rlnn_jax as rl


class Net(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.first = nnx.Linear(inputs, 64, rngs=rngs)
        self.second = nnx.Linear(64, 64, rngs=rngs)
        self.last = nnx.Linear(64, outputs, rngs=rngs)

    def __call__(self, observations):
        x = nnx.silu(self.first(observations))
        return self.last(x + nnx.silu(self.second(x)))


class Head(nnx.Module):
    def __init__(self, trunk, outputs, rngs):
        self.trunk = trunk
        self.last = nnx.Linear(64, outputs, rngs=rngs)

    def __call__(self, observations):
        return self.last(jnp.tanh(self.trunk(observations)))


class Critic(nnx.Module):
    def __init__(self, rngs):
        self.net = Net(3 + 1, 1, rngs)

    def __call__(self, observations, actions):
        return self.net(jnp.concat([observations, actions], axis=-1))


def agents():
    rngs = nnx.Rngs(0)
    trunk = Net(4, 64, rngs)  # Shared by PPO's two heads, and stepped once.
    yield rl.PPO("CartPole-v1", actor=Head(trunk, 2, rngs), critic=Head(trunk, 1, rngs))
    # SAC's actor gives each action's mean, and then its log_std.
    yield rl.SAC("Pendulum-v1", actor=Net(3, 2, rngs), critics=(Critic(rngs), Critic(rngs)))
    yield rl.TD3("Pendulum-v1", actor=Net(3, 1, rngs), critics=(Critic(rngs), Critic(rngs)))
    yield rl.DQN("CartPole-v1", q=Net(4, 2, rngs))


def main():
    for agent, steps in zip(agents(), (50_000, 8_000, 10_000, 50_000), strict=True):
        before, after = agent.evaluate(), agent.learn(steps).evaluate()
        print(f"{type(agent).__name__}: {before:.0f} before, {after:.0f} after")


if __name__ == "__main__":
    main()
