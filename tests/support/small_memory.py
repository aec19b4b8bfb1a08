"""Memory RL at its smallest."""

from rlnn_core import MRLConfig
from rlnn_core.config.sources import merge

WORDS = ["ash", "birch", "cedar", "elm", "fir", "oak"]
SETTINGS = {
    "data": "rows",
    "eval_data": "held",
    "batch_size": 4,
    "update_epochs": 1,
    "model": {"dim": 8, "num_slots": 2, "feed_forward": 8},
}


def rows(count, start=0, follow_ups=3):
    def turn(i, step):
        return {"query": f"{WORDS[(i + step) % 6]} n{i}", "answer": WORDS[(i * step + 1) % 6]}

    return [
        {**turn(i, 0), "interactions": [turn(i, step + 1) for step in range(follow_ups)]}
        for i in range(start, start + count)
    ]


def recall(rl, settings=None, stage=None, **options):
    stages = [{"steps": 2, "epochs": 2, **(stage or {})}]
    config = merge(merge(MRLConfig(), {**SETTINGS, "stages": stages}), settings or {})
    return rl.MRL(config, datasets={"rows": rows(9), "held": rows(3, 9)}, **options)
