"""What a learner asks of a rollout source, and what it does with the episodes."""

from dataclasses import replace

import numpy as np
import pytest
from tiny_models import actor, grpo, token_ppo

import rlnn_torch


class Editing:
    """Wraps the usual source."""

    steps_per_load = 1

    def __init__(self, agent, edit=lambda episode: episode):
        self.inner, self.edit, self.episodes = actor(agent).source, edit, []
        self.load_weights, self.submit = self.inner.load_weights, self.inner.submit
        actor(agent).source = self

    def collect(self):
        self.episodes.append([self.edit(episode) for episode in self.inner.collect()])
        return self.episodes[-1]


def test_an_episode_says_how_it_was_made(tiny):
    agent = grpo(rlnn_torch, tiny())
    source = Editing(agent)
    agent.learn(2)
    assert [{x.policy_version for x in update} for update in source.episodes] == [{0}, {1}]
    assert [x.group for x in source.episodes[0]] == [0] * 4 + [1] * 4
    episodes, stops = [x for update in source.episodes for x in update], agent.tokenizer.stop_ids
    reasons = {(x.finish_reason, x.token_ids[-1] in stops) for x in episodes}
    assert reasons == {("stop", True), ("length", False)}
    with pytest.raises(rlnn_torch.ShapeError, match="loss_mask has 9 flags"):
        replace(episodes[0], loss_mask=[True] * 9)


@pytest.mark.parametrize("make", [grpo, token_ppo])
def test_tokens_outside_the_loss_mask_are_not_trained_on(make, tiny):
    def with_tool_output(counts):
        return lambda x: replace(
            x, token_ids=[*x.token_ids, 5, 6], loss_mask=[True] * len(x.token_ids) + [counts] * 2
        )

    def weights(*edit):
        settings = {"kl_coeff": 0.1, "max_completion_length": 8, "learning_rate": 1e-3}
        agent = make(rlnn_torch, tiny(), settings, rewards=[first_token])
        Editing(agent, *edit)
        return np.concatenate([x.ravel() for x in agent.learn(2).weights().values()])

    def first_token(completion_ids):
        return [ids[0] for ids in completion_ids]

    plain = weights()
    assert np.abs(weights(with_tool_output(False)) - plain).mean() < 1e-7
    longer = weights(with_tool_output(True))
    assert np.abs(longer - plain).mean() > 1e-5
    assert (weights(lambda x: replace(x, token_ids=[*x.token_ids, 5, 6])) == longer).all()
