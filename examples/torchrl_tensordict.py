"""rlnn's advantages in a TorchRL TensorDict. Its PPO losses then skip their own estimator."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import rlnn_torch as rl


def add_advantages(data):
    """`data` is [batch, time], with `state_value` for each step and for its successor."""
    after = data["next"]
    flags = {"terminated": after["terminated"], "truncated": after["done"]}
    data["advantage"], data["value_target"] = rl.gae(
        after["reward"], data["state_value"], after["state_value"], **flags, axis=-2
    )
    return data


def rollout_and_critic():
    torch.manual_seed(0)
    terminated, shape = torch.rand(4, 32, 1) < 0.1, (4, 32)
    after = {
        "observation": torch.randn(*shape, 3),
        "reward": torch.randn(*shape, 1),
        "terminated": terminated,
        "done": terminated | (torch.rand(*shape, 1) < 0.1),
    }
    data = TensorDict({"observation": torch.randn(*shape, 3), "next": after}, shape)
    critic = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["state_value"])
    critic(data["next"])
    return critic(data), critic


if __name__ == "__main__":
    print(add_advantages(rollout_and_critic()[0]))
