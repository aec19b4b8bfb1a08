import pickle
import runpy

import matplotlib.image
import networkx
import pytest
from folders import ROOT
from toy_graph import DATA, MODELS, call, scaling, training

from rlnn_core import GraphError, TokenPPOConfig
from rlnn_core.cli.main import main
from rlnn_core.dataflow import (
    Executor,
    MFCDef,
    MicroBatchSpec,
    ModelCall,
    ModelName,
    OffloadHook,
    ParamReallocHook,
    build_graph,
)
from rlnn_core.language.token_ppo import token_ppo_graph

REMAX = str(ROOT / "examples/remax.py")
TRAINS, FEEDS = "actorTrain criticTrain", "actorGen refInf rewInf criticInf"
# Model, type, parents, children, successors, and whether a source, a sink, and its role's sink.
PPO = {
    "actorGen": (
        "actor/0",
        "generate",
        "",
        f"rewInf refInf criticInf {TRAINS}",
        f"rewInf {TRAINS} refInf criticInf",
        "TFF",
    ),
    "rewInf": ("rew/0", "inference", "actorGen", TRAINS, TRAINS, "FFT"),
    "refInf": ("ref/0", "inference", "actorGen", TRAINS, TRAINS, "FFT"),
    "criticInf": ("critic/0", "inference", "actorGen", TRAINS, TRAINS, "FFF"),
    "actorTrain": ("actor/1", "train_step", FEEDS, "", "", "FTT"),
    "criticTrain": ("critic/1", "train_step", FEEDS, "", "", "FTT"),
}
REINFORCE = {
    "greedyGen": ("actor/0", "generate", "", "greedy_inf", "greedy_inf actorTrain", "TFF"),
    "actorTrain": ("actor/1", "train_step", "sampleGen greedy_inf sample_inf", "", "", "FTT"),
    "greedy_inf": ("rew/0", "inference", "greedyGen", "actorTrain", "actorTrain", "FFT"),
    "sampleGen": (
        "actor/0",
        "generate",
        "",
        "actorTrain sample_inf",
        "actorTrain sample_inf",
        "TFF",
    ),
    "sample_inf": ("rew/0", "inference", "sampleGen", "actorTrain", "actorTrain", "FFT"),
}
EXAMPLES = {
    "ppo": (
        token_ppo_graph,
        PPO,
        11,
        ["actorGen", "criticInf refInf rewInf", TRAINS],
        {
            "input_ids": "actor/0",
            "oldlogp": "actor/0",
            "rew": "rew/0",
            "reflogp": "ref/0",
            "oldvalue": "critic/0",
        },
        {
            "prompt": "actor/0",
            "input_ids": "rew/0 ref/0 critic/0 actor/1 critic/1",
            **dict.fromkeys(("oldlogp", "reflogp", "rew", "oldvalue"), "actor/1 critic/1"),
        },
    ),
    "remax": (
        runpy.run_path(REMAX)["calls"],
        REINFORCE,
        5,
        ["greedyGen sampleGen", "greedy_inf sample_inf", "actorTrain"],
        {
            "greedy_input_ids": "actor/0",
            "sampled_input_ids": "actor/0",
            "greedy_rew": "rew/0",
            "sample_rew": "rew/0",
        },
        {
            "prompt": "actor/0 actor/0",
            "sampled_input_ids": "actor/1 rew/0",
            "greedy_input_ids": "rew/0",
            **dict.fromkeys(("greedy_rew", "sample_rew"), "actor/1"),
        },
    ),
}


def row(node):
    kin = (
        " ".join(x.name for x in xs) for xs in (node.parents, node.children, node.all_successors)
    )
    flags = "".join("FT"[x] for x in (node.is_src, node.is_dst, node.is_dst_of_model_role))
    return str(node.model_name), node.interface_type.value, *kin, flags


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_graphs(name):
    make, table, edges, levels, producers, consumers = EXAMPLES[name]
    calls = make(TokenPPOConfig())
    graph = build_graph(calls)
    assert graph.number_of_edges() == edges
    assert [" ".join(sorted(x)) for x in networkx.topological_generations(graph)] == levels
    for nodes in (calls, pickle.loads(pickle.dumps(calls))):
        assert (nodes, len({*nodes, *calls})) == (calls, len(table))
        assert [(node.name, row(node)) for node in nodes] == list(table.items())
        for node in nodes:
            node._G = graph
            assert {key: str(x) for key, x in node.data_producers.items()} == producers
            assert {k: " ".join(map(str, x)) for k, x in node.data_consumers.items()} == consumers
            kinds = [
                node.interface_type.value == x for x in ("generate", "inference", "train_step")
            ]
            assert [node.is_generate, node.is_inference, node.is_train] == kinds
            assert (node.is_train(), node.all_successors()) == (kinds[2], node.all_successors)


def test_edges_carry_keys_in_the_consumers_order():
    graph = build_graph(
        [call("b", input_keys=["y", "data", "x"]), call("a", output_keys=["x", "y", "z"])]
    )
    assert (graph.edges["a", "b"]["keys"], graph.graph["dataset_keys"]) == (["y", "x"], ["data"])
    assert (MFCDef, len(build_graph([]))) == (ModelCall, 0)
    assert ModelName("a", 1) < ModelName("b") == call("c", model="b").model_name


def hooked(hook, *, before=False):
    node = scaling("a", "tokens", "scaled")
    (node.add_pre_hook if before else node.add_post_hook)(hook)
    return node


def run(*calls, data=DATA):
    return Executor(calls, MODELS).run(data)


MISTAKES = {
    "more than one call is named a": lambda: build_graph([call("a"), call("a")]),
    "a and b both give the key 'y'": lambda: run(scaling("a", "x", "y"), scaling("b", "x", "y")),
    "a gives y to b; b gives x to a": lambda: run(scaling("a", "x", "y"), scaling("b", "y", "x")),
    "cycle: a gives x to a": lambda: run(scaling("a", "x", "x")),
    r"no call gives 'x' to a, and the data has only \['tokens'\]": lambda: run(
        scaling("a", "x", "y")
    ),
    "in no graph yet": lambda: call("a").parents,
    "must be a list": lambda: call("a", input_keys="prompt"),
    "cannot offload": lambda: hooked(OffloadHook(), before=True),
    "a source or a target": lambda: hooked(ParamReallocHook("net", "ema")),
    "a role of its own": lambda: run(hooked(ParamReallocHook(target=ModelName("net", 1), eta=0.5))),
    "two inputs one name": lambda: call("a", input_keys=["x", "y"], input_key_remap={"y": "x"}),
    "needs a model for 'nett'": lambda: run(hooked(ParamReallocHook("nett"))),
    "passes and ranks need 5": lambda: run(call("a", mb_spec=MicroBatchSpec(5))),
    "must return 4 values under 'z'": lambda: run(
        call("a", input_keys=["x"], output_keys=["z"]), data={"x": [1] * 4}
    ),
    "one value for each sequence": lambda: run(call("a"), data={"x": [1], "y": [1, 2]}),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_named(words):
    with pytest.raises(GraphError, match=words):
        MISTAKES[words]()


def test_n_seqs_remaps_and_repeats():
    first = scaling("a", "tokens", "scaled", n_seqs=3, args={"by": 2})
    with Executor([training(n_seqs=2), first], MODELS) as executor:
        step = executor.run(DATA, rate=0.5)
        assert step.data == {**DATA, "scaled": [2, 6, 8, 0]}
        assert step.stats == {
            "a": {"rows": (3 * 3 + 1 * 1) / 4},
            "train": {"pieces": 1, "rate": 0.5},
        }
        assert executor.ask("net", "report")[0] == 1 - 0.5 - 0.5
    assert min(step.seconds[name] for name in ("a", "train")) > 0


@pytest.mark.parametrize(
    ("spec", "pieces"),
    [((1, 7), [4]), ((2,), [2, 2]), ((1, 4), [2, 2]), ((2, 3), [1, 1, 2]), ((1, 1), [1] * 4)],
)
def test_micro_batches(spec, pieces):
    spec = MicroBatchSpec(*spec)
    step = run(scaling("a", "tokens", "scaled", mb_spec=spec), training(mb_spec=MicroBatchSpec(3)))
    assert step.data["scaled"] == [1, 3, 4, 0]
    assert step.stats["a"]["rows"] == sum(size * size for size in pieces) / 4
    assert step.stats["train"]["pieces"] == 3


def test_hooks(caplog):
    first, train = scaling("a", "tokens", "scaled", log_return_value=True), training()
    first.add_post_hook(OffloadHook())
    train.add_post_hook(ParamReallocHook(target="ema", eta=0.25))
    executor = Executor([first, train], MODELS)
    executor.run(DATA)
    assert executor.ask("net", "report") == (0.75, ["off", "on"])
    assert executor.ask("ema", "report") == (0.25 * 0.75 + 0.75 * 5, [])
    assert "a returned {'rows': 4.0}" in caplog.text
    assert run(hooked(ParamReallocHook(source="ema"), before=True)).data["scaled"] == [5, 15, 20, 0]


@pytest.mark.parametrize("name", ["grpo", "token-ppo", f"{REMAX}:calls"], ids=lambda x: x[-11:])
def test_the_command_draws_a_graph(name, tmp_path, capsys):
    assert main(["graph", name, "--png", str(tmp_path / "a.png")]) == 0
    assert "actorTrain (actor/1, train_step)" in capsys.readouterr().out
    assert matplotlib.image.imread(tmp_path / "a.png")[..., :3].std() > 0.05


def test_a_late_hook_is_refused():
    executor = Executor([node := scaling("a", "tokens", "scaled")], MODELS)
    node.add_post_hook(ParamReallocHook(target="ema"))
    with pytest.raises(GraphError, match="add it before"):
        executor.run(DATA)
