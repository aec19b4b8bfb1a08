"""Your own `mlx.nn.Module` in each learner."""

import mlx.core as mx
from mlx import nn

import rlnn_mlx as rl


class Net(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = nn.Linear(inputs, 64)
        self.second = nn.Linear(64, 64)
        self.last = nn.Linear(64, outputs)

    def __call__(self, observations):
        x = nn.silu(self.first(observations))
        return self.last(x + nn.silu(self.second(x)))


class Head(nn.Module):
    def __init__(self, trunk, outputs):
        super().__init__()
        self.trunk = trunk
        self.last = nn.Linear(64, outputs)

    def __call__(self, observations):
        return self.last(mx.tanh(self.trunk(observations)))


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net(3 + 1, 1)

    def __call__(self, observations, actions):
        return self.net(mx.concatenate([observations, actions], axis=-1))


def agents():
    mx.random.seed(0)
    trunk = Net(4, 64)  # Shared by PPO's two heads, and stepped once.
    yield rl.PPO("CartPole-v1", actor=Head(trunk, 2), critic=Head(trunk, 1))
    # SAC's actor gives each action's mean, and then its log_std.
    yield rl.SAC("Pendulum-v1", actor=Net(3, 2), critics=(Critic(), Critic()))
    yield rl.TD3("Pendulum-v1", actor=Net(3, 1), critics=(Critic(), Critic()))
    yield rl.DQN("CartPole-v1", q=Net(4, 2))


def main():
    for agent, steps in zip(agents(), (50_000, 8_000, 10_000, 50_000), strict=True):
        before, after = agent.evaluate(), agent.learn(steps).evaluate()
        print(f"{type(agent).__name__}: {before:.0f} before, {after:.0f} after")


if __name__ == "__main__":
    main()
