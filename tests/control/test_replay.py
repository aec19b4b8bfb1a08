import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlnn_core import ConfigError, Rollout
from rlnn_core.control.envs.actions import ActionDecoder
from rlnn_core.control.envs.observations import ObservationEncoder
from rlnn_core.control.experience.priorities import Priorities
from rlnn_core.control.experience.replay import ReplayBuffer

GAMMA = 0.5


def buffer(capacity, n_step=1, space=None):
    encode = ObservationEncoder(space or Box(0, 1e6, (1,)))
    return ReplayBuffer(capacity, encode, ActionDecoder(Discrete(2)), gamma=GAMMA, n_step=n_step)


def numbered(rng, copies, length):
    """Each observation is its own number, and its successor is that plus a half."""
    shape = (copies, length)
    numbers = np.arange(copies * length, dtype="f").reshape(*shape, 1)
    terminated, truncated, skipped = rng.random((3, *shape)) < 0.15
    real = ~(skipped & np.roll(terminated | truncated, 1, axis=1))
    real[:, 0] = True
    rewards = rng.normal(size=shape).astype("f")
    return Rollout(
        numbers, np.zeros(shape, int), rewards, numbers + 0.5, terminated, truncated, real
    )


@pytest.mark.parametrize("capacity", [1, 2, 7, 1000])
@pytest.mark.parametrize("n_step", [1, 2, 4])
def test_windows_stop_at_episode_ends_and_at_the_newest_step(capacity, n_step):
    rollout, replay = numbered(np.random.default_rng(capacity), 3, 40), buffer(capacity, n_step)
    for t in range(0, 40, 5):
        replay.add(Rollout(*(field[:, t : t + 5] for field in rollout)))
    assert len(replay) == min(capacity, rollout.mask.sum())
    batch = replay.batch(np.arange(len(replay)))
    newest = rollout.observations[..., 0].T[rollout.mask.T][-capacity:]
    assert sorted(batch.observations[:, 0]) == sorted(newest)
    for row, number in enumerate(batch.observations[:, 0]):
        copy, first = divmod(int(number), 40)
        last, ends = first, rollout.terminated[copy] | rollout.truncated[copy]
        while last - first + 1 < n_step and last < 39 and not ends[last]:
            last += 1
        total = sum(GAMMA ** (t - first) * rollout.rewards[copy, t] for t in range(first, last + 1))
        assert batch.rewards[row] == pytest.approx(total, abs=1e-6)
        assert batch.next_observations[row] == rollout.next_observations[copy, last]
        assert batch.terminated[row] == rollout.terminated[copy, last]
        assert (1 if n_step == 1 else batch.discounts[row]) == GAMMA ** (last - first)


def test_no_window_crosses_a_restart():
    replay, ones, no = buffer(4, 2), np.ones((1, 1), "f"), np.zeros((1, 1), bool)
    step = Rollout(ones[..., None], no, ones, ones[..., None], no, no)
    replay.add(step)
    replay.end_episodes()
    replay.add(step)
    replay.add(step)
    assert replay.batch(np.arange(3)).rewards.tolist() == [1, 1.5, 1]


@pytest.mark.parametrize("space", [Box(0, 255, (256,), np.uint8), Discrete(256, start=-3)])
def test_observations_are_stored_small_and_come_back_exact(space):
    encode = ObservationEncoder(space)
    raw = np.arange(256, dtype=np.uint8)[None] if isinstance(space, Box) else np.array([-3, 252])
    (field,) = encode.fields
    packed = field.pack(encode(raw))
    assert packed.nbytes == raw.nbytes
    assert np.array_equal(field.unpack(packed), encode(raw))


def filmed(rng, space, axis, copies, length):
    """Stacks of the last four frames, in episodes that start with their first frame repeated."""
    encode, frame = ObservationEncoder(space), np.delete(space.shape, axis)
    ends, stacks = rng.random((copies, length)) < 0.05, np.zeros((2, copies, length, *space.shape))
    for copy, t in np.ndindex(copies, length):
        if t == 0 or ends[copy, t - 1]:
            latest = [rng.integers(256, size=frame)] * 4
        stacks[0, copy, t] = np.stack(latest, axis)
        latest = [*latest[1:], rng.integers(256, size=frame)]
        stacks[1, copy, t] = np.stack(latest, axis)
    before, after = (np.stack([encode(x.astype(np.uint8)) for x in side]) for side in stacks)
    numbers = np.arange(copies * length, dtype="f").reshape(copies, length)
    return Rollout(before, np.zeros_like(ends, int), numbers, after, ends, np.zeros_like(ends))


@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 16, 20), 0), ((16, 20, 4), 2), ((4, 9, 10, 3), 0)]
)
@pytest.mark.parametrize("capacity", [1, 50, 1000])
def test_each_frame_is_stored_once_and_every_stack_comes_back(shape, axis, capacity):
    space = Box(0, 255, shape, np.uint8)
    rollout = filmed(np.random.default_rng(0), space, axis, 3, 100)
    first, replay = buffer(capacity, space=space), buffer(capacity, space=space)
    first.add(Rollout(*(field[:, :60] for field in rollout[:6])))
    replay.restore(first.state())
    replay.add(Rollout(*(field[:, 60:] for field in rollout[:6])))
    batch = replay.batch(np.arange(len(replay)))
    copies, times = divmod(batch.rewards.astype(int), 100)
    assert np.array_equal(batch.observations, rollout.observations[copies, times])
    assert np.array_equal(batch.next_observations, rollout.next_observations[copies, times])
    assert len(replay.state()["frames"]) < 1.1 * len(replay) + 30


def test_a_buffer_larger_than_memory_is_refused():
    with pytest.raises(ConfigError, match=r"buffer_size=1000000000 needs 7,1\d\d.\d GB"):
        buffer(10**9, space=Box(0, 255, (84, 84, 4), np.uint8))


def test_priorities_set_the_odds_and_the_weights_undo_them():
    priorities = Priorities(7, alpha=0.5)
    priorities.admit([0, 1, 2])
    priorities.update(np.arange(3), np.array([1.0, -4.0, 25.0]))
    priorities.admit([3])
    slots, weights = priorities.sample(np.random.default_rng(0), 1300, beta=1.0)
    assert np.bincount(slots) == pytest.approx([100, 200, 500, 500], abs=2)
    assert weights == pytest.approx(np.array([1, 1 / 2, 1 / 5, 1 / 5])[slots], rel=1e-5)
