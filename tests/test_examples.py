import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_a_users_own_modules_train_and_resume(rl, tmp_path):
    example = runpy.run_path(str(EXAMPLES / f"own_modules_{rl.ENGINE.name}.py"))
    for agent, twin in zip(example["agents"](), example["agents"](), strict=True):
        start = agent.weights()
        trained = agent.learn(1024).weights()
        assert all((start[k] != trained[k]).any() for k in start if not k.startswith("target_q."))
        agent.save(tmp_path)
        twin.load(tmp_path)
        assert twin.evaluate(episodes=1) == agent.evaluate(episodes=1)
