"""PPO in flax and optax, with the environment, the estimator and every update in one `jax.jit`.

The agent walks a corridor, and is paid for reaching its right end.
"""

import jax
import jax.numpy as jnp
import optax
from flax import linen

import rlnn_jax as rl

CELLS, ENVS, STEPS, UPDATES, EPOCHS = 6, 32, 16, 30, 4
NETWORK, OPTIMIZER = linen.Dense(3), optax.adam(0.05)


def policy_and_value(params, cells):
    outputs = NETWORK.apply(params, jax.nn.one_hot(cells, CELLS))
    return rl.Categorical(outputs[..., :2]), outputs[..., 2]


def update(carry, key):
    params, optimizer_state, cells = carry

    def step(cells, uniform):
        actions = policy_and_value(params, cells)[0].sample(uniform)
        following = jnp.maximum(cells + 2 * actions - 1, 0)
        done = following == CELLS - 1
        return jnp.where(done, 0, following), (cells, actions, following, done)

    noise = jax.random.uniform(key, (STEPS, ENVS))
    cells, (visited, actions, following, done) = jax.lax.scan(step, cells, noise)
    old_policy, old_values = policy_and_value(params, visited)
    next_values = policy_and_value(params, following)[1]
    advantages, returns = rl.gae(done * 1.0, old_values, next_values, terminated=done, axis=0)

    def loss(params):
        policy, values = policy_and_value(params, visited)
        log_probs = policy.log_prob(actions), old_policy.log_prob(actions)
        actor = rl.ppo_policy_loss(*log_probs, rl.whiten(advantages))
        return actor + rl.clipped_value_loss(values, old_values, returns)

    def epoch(_, state):
        updates, optimizer_state = OPTIMIZER.update(jax.grad(loss)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), optimizer_state

    params, optimizer_state = jax.lax.fori_loop(0, EPOCHS, epoch, (params, optimizer_state))
    return (params, optimizer_state, cells), done.mean()


@jax.jit
def train(key):
    """Returns each update's reward for a step, which is at best 1 / (CELLS − 1)."""
    params = NETWORK.init(key, jnp.zeros(CELLS))
    start = params, OPTIMIZER.init(params), jnp.zeros(ENVS, int)
    return jax.lax.scan(update, start, jax.random.split(key, UPDATES))[1]


if __name__ == "__main__":
    print(train(jax.random.key(0)))
