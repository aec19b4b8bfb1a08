"""What a whole PPO iteration in TorchRL gains from rlnn's estimator in place of TorchRL's `GAE`.

An iteration collects 1,024 steps of CartPole, and trains on them for 10 epochs of 4 mini-batches.
It estimates advantages before every epoch, as TorchRL's PPO tutorial does, or else only once.
TorchRL's estimator is timed both as it comes and with `vectorized=True`.
"""

import sys
from functools import partial

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from timing import interleaved, ratio
from torchrl.envs import ExplorationType, GymEnv, SerialEnv
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import rlnn_torch as rl
from rlnn_torch.integrations.torchrl import ValueEstimator

STEPS, EPOCHS, MINI_BATCH = 1024, 10, 256
ESTIMATORS = {
    "rlnn": partial(ValueEstimator, rl.GAE(0.99, 0.95)),
    "default": partial(GAE, gamma=0.99, lmbda=0.95),
    "vectorized": partial(GAE, gamma=0.99, lmbda=0.95, vectorized=True),
}


class Learner:
    def __init__(self, estimator, envs):
        torch.manual_seed(0)
        policy, value = (MLP(4, outputs, num_cells=[64, 64]) for outputs in (2, 1))
        self.actor = ProbabilisticActor(
            TensorDictModule(policy, ["observation"], ["logits"]),
            ["logits"],
            distribution_class=OneHotCategorical,
            default_interaction_type=ExplorationType.RANDOM,
            return_log_prob=True,
        )
        critic = TensorDictModule(value, ["observation"], ["state_value"])
        self.estimator = estimator(value_network=critic, average_gae=True)
        self.loss = ClipPPOLoss(self.actor, critic)
        # With no learning, episodes stay as long in every round and for every contender.
        self.optimizer = torch.optim.Adam(self.loss.parameters(), 0.0)
        self.env, self.steps = make_env(envs), STEPS // envs
        self.env.set_seed(0)

    @torch.no_grad()
    def collect(self):
        return self.env.rollout(self.steps, self.actor, break_when_any_done=False)

    def iterate(self, estimates):
        data = self.collect()
        for epoch in range(EPOCHS):
            if epoch < estimates:
                self.estimator(data)
            for rows in torch.randperm(STEPS).split(MINI_BATCH):
                terms = self.loss(data.reshape(-1)[rows])
                self.optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                self.optimizer.step()


def make_env(count):
    return GymEnv("CartPole-v1") if count == 1 else SerialEnv(count, partial(GymEnv, "CartPole-v1"))


def report(title, contenders, rounds):
    times = interleaved(contenders, rounds)
    ours = times.pop("rlnn")
    gains = (f"{x} {1e3 * np.median(y):.1f} ms, {ratio(y, ours)}" for x, y in times.items())
    print(f"{title}: rlnn {1e3 * np.median(ours):.1f} ms; {'; '.join(gains)}", flush=True)


def main(rounds=7):
    torch.set_num_threads(1)
    for envs, each in ((1, (EPOCHS, 1)), (8, (EPOCHS,))):
        learners = {name: Learner(make, envs) for name, make in ESTIMATORS.items()}
        shape, data = f"{envs} x {STEPS // envs}", learners["rlnn"].collect()
        alone = {name: partial(x.estimator, data) for name, x in learners.items()}
        report(f"{shape}, the estimator with its critic", alone, rounds)
        for estimates in each:
            whole = {name: partial(x.iterate, estimates) for name, x in learners.items()}
            report(f"{shape}, an iteration with {estimates} estimates", whole, rounds)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
