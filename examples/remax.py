"""ReMax (Li et al. 2024) as a graph of five calls: REINFORCE against the greedy reply's reward.

python examples/remax.py torch model_name=HuggingFaceTB/SmolLM2-135M-Instruct steps=10
rlnn graph examples/remax.py:calls --png remax.png
"""

import sys
from importlib import import_module

import numpy as np

import rlnn_core
from rlnn_core.config import apply_overrides
from rlnn_core.dataflow import ModelCall, ModelInterfaceAbstraction, ModelName


def calls(config):
    def call(name, kind, interface, model, args=None, **keys):
        impl = ModelInterfaceAbstraction(interface, args or {})
        return ModelCall(name, config.sequences_per_update, kind, impl, model, **keys)

    def generate(name, key, **args):
        keys = {"output_keys": [key], "output_key_remap": {"input_ids": key}}
        return call(name, "generate", "generate", "actor", args, input_keys=["prompt"], **keys)

    def reward(name, replies, key):
        inputs = {"input_keys": [replies], "input_key_remap": {replies: "input_ids"}}
        outputs = {"output_keys": [key], "output_key_remap": {"rew": key}}
        return call(name, "inference", "reward", "rew", **inputs, **outputs)

    inputs = ["sampled_input_ids", "greedy_rew", "sample_rew"]
    return [
        generate("greedyGen", "greedy_input_ids", greedy=True),
        call("actorTrain", "train_step", "remax", ModelName("actor", 1), input_keys=inputs),
        reward("greedy_inf", "greedy_input_ids", "greedy_rew"),
        generate("sampleGen", "sampled_input_ids"),
        reward("sample_inf", "sampled_input_ids", "sample_rew"),
    ]


def loss(log_probs, mask, advantages):
    return rlnn_core.reinforce_loss(log_probs, advantages, mask)


def train(model, batch):
    advantages = np.nan_to_num(np.subtract(batch["sample_rew"], batch["greedy_rew"]))
    return model.train(loss, batch["sampled_input_ids"], batch, advantages=advantages)


def learner(rl, config, **parts):
    return rl.GraphLearner(calls(config), config, interfaces={"remax": train}, **parts)


if __name__ == "__main__":
    small = {"num_generations": 4, "max_new_tokens": 12, "eval_max_new_tokens": 12, "steps": 10}
    config = apply_overrides(rlnn_core.LanguageConfig(learning_rate=1e-5, **small), sys.argv[2:])
    agent = learner(import_module(f"rlnn_{sys.argv[1]}"), config)
    before = agent.evaluate()
    agent.learn(callbacks=[lambda _, record: print(record["update"], record["reward_mean"])])
    print(f"Held-out score: {before:.2f} before, {agent.evaluate():.2f} after")
    agent.close()
