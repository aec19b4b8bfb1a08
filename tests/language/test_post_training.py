"""SFT, DPO, the reward model and distillation: against TRL, plain Torch and each other."""

from importlib import import_module

import numpy as np
import pytest
import torch
import transformers
from post_training import CHATS, COMPLETIONS, DATA, PAIRS, gap, gradient, learner
from tiny_models import TEMPLATE, grpo, write_model
from torch.nn.functional import logsigmoid

import rlnn_torch
from rlnn_core import ConfigError, LoRAConfig, ModelError

each_learner = pytest.mark.parametrize("name", DATA)
MARKED = TEMPLATE.replace(
    "{{ '<turn>' + m.content + '<end>' }}",
    "<turn>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}",
)
TEXTS = [{"prompt": "ab" * n + "c", "completion": str(7**n)} for n in range(1, 5)]
TEXT_PAIRS = [{"prompt": x["prompt"], "chosen": x["completion"], "rejected": "a1"} for x in TEXTS]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("teacher"), "qwen2", hidden_size=32)


@pytest.fixture(scope="module")
def classifier(tiny, tmp_path_factory):
    """With a head that is not 0, and no padding token, so that the last token is always read."""
    folder = tmp_path_factory.mktemp("classifier")
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    kind.from_pretrained(tiny("qwen2"), num_labels=1, pad_token_id=0).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny(), pad_token="<unk>").save_pretrained(folder)
    return str(folder)


def made(rl, name, tiny, teacher, settings=None, **parts):
    own = {"teacher_name": teacher} if name == "Distill" else {}
    return learner(rl, name, tiny(), own | (settings or {}), **parts)


def in_trl(trainer, folder, rows, tmp_path, change=None, **settings):
    """The loss and the gradient of one batch of all the rows."""
    import datasets
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = MARKED
    options = {"output_dir": tmp_path, "use_cpu": True, "bf16": False, "report_to": "none"}
    options |= {"per_device_train_batch_size": len(rows), "model_init_kwargs": {"dtype": "float32"}}
    theirs = getattr(trl, f"{trainer}Trainer")(
        folder,
        args=getattr(trl, f"{trainer}Config")(**options, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    if change:
        theirs.model.load_state_dict({k: torch.tensor(x) for k, x in change.items()})
    theirs.current_gradient_accumulation_steps = 1
    loss = theirs.compute_loss(theirs.model, next(iter(theirs.get_train_dataloader())))
    loss.backward()
    named = theirs.model.named_parameters()
    return loss.item(), {k.replace("score.", "value_head."): x.grad.numpy() for k, x in named}


def assert_same_step(agent, loss, wanted):
    assert agent.step()["loss"] == pytest.approx(loss, abs=1e-5, rel=1e-5)
    scale = max(np.abs(x).max() for x in wanted.values())
    assert scale > 1e-3
    assert gap(gradient(agent), wanted) < 1e-5 * max(1, scale)


@pytest.mark.parametrize(
    "rows",
    [
        CHATS[:4],
        *(pytest.param(x, marks=pytest.mark.slow) for x in (COMPLETIONS[:4], TEXTS)),
        pytest.param([{"text": x["prompt"]} for x in TEXTS], marks=pytest.mark.slow),
    ],
)
def test_sft_is_trls(rows, tiny, tmp_path):
    wanted = in_trl("SFT", tiny(), rows, tmp_path, assistant_only_loss="messages" in rows[0])
    assert_same_step(learner(rlnn_torch, "SFT", tiny(), {"preset": "trl"}, data=rows), *wanted)


@pytest.mark.parametrize(
    ("rows", "loss", "smoothing"),
    [
        (PAIRS[:4], "sigmoid", 0.0),
        pytest.param(TEXT_PAIRS, "robust", 0.2, marks=pytest.mark.slow),
        pytest.param(PAIRS[:4], "ipo", 0.0, marks=pytest.mark.slow),
    ],
)
def test_dpo_is_trls(rows, loss, smoothing, tiny, tmp_path):
    settings = {"beta": 0.3, "label_smoothing": smoothing}
    agent = learner(
        rlnn_torch, "DPO", tiny(), {**settings, "preset": "trl", "loss": loss}, data=rows
    )
    rng = np.random.default_rng(0)  # Away from the reference, where every such loss is alike.
    moved = {k: x + rng.normal(0, 0.02, x.shape).astype("f") for k, x in agent.weights().items()}
    agent._actor.set_weights(moved)
    assert_same_step(
        agent, *in_trl("DPO", tiny(), rows, tmp_path, moved, loss_type=[loss], **settings)
    )


@pytest.mark.parametrize("rows", [PAIRS[:4], pytest.param(TEXT_PAIRS, marks=pytest.mark.slow)])
def test_the_reward_model_is_trls(rows, classifier, tmp_path):
    rows = [{**row, "margin": 0.2 * n} for n, row in enumerate(rows)]
    settings = {"center_rewards_coefficient": 0.05}
    agent = learner(rlnn_torch, "RewardModel", classifier, {**settings, "preset": "trl"}, data=rows)
    assert_same_step(agent, *in_trl("Reward", classifier, rows, tmp_path, **settings))


def plain(folder):
    """transformers would not train the embedding of the padding token, which also ends a turn."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.get_input_embeddings().padding_idx = None
    return model


def log_probs(model, prompt, reply):
    logits = model(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_losses_without_a_reference_are_the_papers(loss, tiny):
    model = plain(tiny())
    agent = learner(rlnn_torch, "DPO", tiny(), {"loss": loss}, data=PAIRS[:4])
    prompts, replies, *_ = agent._sequences(agent._task.train)[1]
    means = torch.stack(
        [
            log_probs(model, x, y)[range(len(y)), y].mean()
            for x, y in zip(prompts, replies, strict=True)
        ]
    )
    odds = means - torch.log1p(-means.exp())
    value = {
        "simpo": -logsigmoid(2 * (means[::2] - means[1::2]) - 0.5),
        "orpo": -means[::2] - 0.1 * logsigmoid(odds[::2] - odds[1::2]),
    }[loss].mean()
    value.backward()
    assert_same_step(agent, value.item(), {k: x.grad.numpy() for k, x in model.named_parameters()})


@pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl", "jsd", "sampled"])
def test_distillation_is_the_papers_and_lowers_the_kl(divergence, tiny, teacher):
    settings = {"divergence": divergence, "temperature": 0.8, "num_generations": 4}
    agent, seen = made(rlnn_torch, "Distill", tiny, teacher, settings), []
    play = agent._actor.play
    agent._actor.play = lambda *x: seen.append(play(*x)) or seen[-1]
    before, _, ours = agent.evaluate(), agent.step(), gradient(agent)
    models = [plain(x) for x in (tiny(), teacher)]
    q, p = (
        (
            torch.cat([log_probs(m, x.prompt.token_ids, x.token_ids) for x in seen[-1]]) / 0.8
        ).log_softmax(-1)
        for m in models
    )
    p, drawn = p.detach(), (range(len(q)), [t for x in seen[-1] for t in x.token_ids])
    mixture = ((p.exp() + q.exp()) / 2).log()
    {
        "reverse_kl": (q.exp() * (q - p)).sum(-1),
        "forward_kl": (p.exp() * (p - q)).sum(-1),
        "jsd": (p.exp() * (p - mixture) + q.exp() * (q - mixture)).sum(-1) / 2,
        "sampled": (q - p).detach()[drawn] * q[drawn],
    }[divergence].mean().backward()
    assert gap(ours, {k: x.grad.numpy() for k, x in models[0].named_parameters()}) < 1e-5
    assert agent.learn(25).evaluate() < 0.6 * before


@pytest.mark.parametrize("lora", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", ["mlx", pytest.param("jax", marks=pytest.mark.slow)])
@each_learner
def test_the_backends_agree_and_each_resumes_anothers(name, backend, lora, tiny, teacher, tmp_path):
    settings = {"lora": LoRAConfig(rank=lora), "use_compile": backend == "jax"}
    settings |= {"preset": "trl"} if name == "SFT" else {}
    first, second = (
        made(x, name, tiny, teacher, settings)
        for x in (rlnn_torch, import_module(f"rlnn_{backend}"))
    )
    first.learn(2).save(tmp_path)
    second.load(tmp_path)
    ours, theirs = first.step(), second.step()
    assert theirs == pytest.approx(ours, abs=1e-5, rel=1e-5)
    assert ours["grad_norm"] > 1e-3
    assert gap(gradient(first), gradient(second)) < 1e-5 * max(1, ours["grad_norm"])


@each_learner
def test_micro_batches_change_nothing(name, tiny, teacher):
    whole, parted = (
        made(rlnn_torch, name, tiny, teacher, {"micro_batch_tokens": n}) for n in (4096, 1)
    )
    assert parted.learn(1).step() == pytest.approx(whole.learn(1).step(), abs=1e-4, rel=1e-4)


@pytest.mark.parametrize("name", ["SFT", "DPO", "RewardModel"])
def test_it_learns_and_comes_back_from_a_checkpoint(name, tiny, tmp_path):
    agent = learner(rlnn_torch, name, tiny())
    before, after = agent.evaluate(), agent.learn(24).evaluate()
    assert after < before / 2 if name == "SFT" else (before, after) == pytest.approx((0.5, 1))
    agent.save(tmp_path)
    with pytest.raises(ValueError, match="your own data; pass data="):
        type(agent).from_checkpoint(tmp_path)
    again = type(agent).from_checkpoint(tmp_path, data=DATA[name], eval_data=DATA[name])
    assert again.step() == agent.step()


@pytest.mark.one_backend
@pytest.mark.parametrize("lora", [0, 2])
def test_a_reward_model_scores_alike_wherever_it_goes(rl, lora, tiny, tmp_path):
    agent = learner(rl, "RewardModel", tiny(), {"lora": LoRAConfig(rank=lora)}).learn(3)
    agent.export(tmp_path / "rm", adapter=bool(lora))
    user = grpo(rl, tiny(), {"reward_model": str(tmp_path / "rm"), "rewards": ()})
    user.step()
    prompts, replies, rewards = (
        [x[k] for x in user.samples] for k in ("prompt", "completion", "reward")
    )
    assert np.std(rewards) > 1e-3
    assert agent.score(prompts, replies) == pytest.approx(rewards, abs=1e-5)
    again = learner(rl, "RewardModel", tmp_path / "rm")
    assert again.score(prompts, replies) == pytest.approx(rewards, abs=1e-5)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "rm", num_labels=1
    )
    ids = agent.tokenizer.encode_with_reply(prompts[0], replies[0])
    assert theirs(torch.tensor([ids])).logits.item() == pytest.approx(rewards[0], abs=1e-5)


def test_a_teacher_is_needed_and_must_share_the_tokens(tiny, tmp_path):
    from chat_models import write_chat_model

    with pytest.raises(ConfigError, match="set teacher_name"):
        learner(rlnn_torch, "Distill", tiny())
    with pytest.raises(ModelError, match="another tokenizer"):
        learner(rlnn_torch, "Distill", tiny(), {"teacher_name": str(write_chat_model(tmp_path))})


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DPOConfig", {"simpo_margin": 1.0}),
        ("DPOConfig", {"loss": "ipo", "label_smoothing": 0.1}),
        ("DPOConfig", {"preset": "trl", "label_smoothing": 0.1}),
        ("DistillConfig", {"jsd_beta": 0.2}),
        ("GRPOConfig", {"overlong_coef": 2.0}),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(kind, settings):
    with pytest.raises(ConfigError, match=[*settings][-1]):
        getattr(rlnn_torch, kind)(**settings)
