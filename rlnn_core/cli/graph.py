"""`rlnn graph`."""

import argparse
import inspect
from pathlib import Path
from typing import Any

from rlnn_core.cli.commands import Commands
from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.config.references import find_function
from rlnn_core.errors import GraphError, suggestion


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("graph", help="list or draw an algorithm's model calls")
    parser.add_argument("name", help="grpo, token-ppo, or file.py:function that returns your calls")
    parser.add_argument("--png", metavar="FILE", type=Path, help="draw it")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from rlnn_core.dataflow import build_graph
    from rlnn_core.language.grpo import grpo_graph
    from rlnn_core.language.token_ppo import token_ppo_graph

    shipped = {"grpo": grpo_graph, "token-ppo": token_ppo_graph}
    if arguments.name not in shipped and ":" not in arguments.name:
        raise GraphError(
            f"there is no graph {arguments.name!r}; {suggestion(arguments.name, shipped)}"
        )
    make: Any = shipped.get(arguments.name) or find_function("name", arguments.name)
    calls = make(GRPOConfig(kl_coeff=0.01)) if inspect.signature(make).parameters else make()
    build_graph(calls, graph_path=arguments.png)
    for call in calls:
        flow = f"{', '.join(call.input_keys)} -> {', '.join(call.output_keys) or 'weights'}"
        print(f"{call.name} ({call.model_name}, {call.interface_type.value}): {flow}")
    return 0
