"""What `max_staleness` gains when a reward waits as long as an update computes."""

import sys
import time
from contextlib import closing
from dataclasses import replace

from language_updates import CONFIG, reward, rows_of

import rlnn_torch as rl

UPDATES, TARGET = 8, 1.6


def seconds_each(staleness, wait):
    def slow(completion_ids):
        time.sleep(wait)
        return reward(completion_ids)

    config = replace(CONFIG, steps=UPDATES, max_staleness=staleness, learning_rate=0.0)
    with closing(rl.GRPO(config, data=rows_of("addition"), rewards=[slow])) as agent:
        start = time.perf_counter()
        agent.learn()
        return (time.perf_counter() - start) / UPDATES


if __name__ == "__main__":
    computing = seconds_each(0, 0.0)
    in_turn, overlapped = seconds_each(0, computing), seconds_each(2, computing)
    print(f"An update computes for {computing:.1f} s, and its reward waits as long.")
    print(f"max_staleness=0: {in_turn:.1f} s each; max_staleness=2: {overlapped:.1f} s each")
    print(f"{in_turn / overlapped:.2f}x, over whole runs of {UPDATES} updates")
    sys.exit(in_turn / overlapped < TARGET)
