"""`rlnn convert`."""

import argparse
import json
import tomllib
from pathlib import Path
from textwrap import wrap

from rlnn_core.cli import settings
from rlnn_core.cli.commands import Commands
from rlnn_core.config import from_trl
from rlnn_core.errors import ConfigError, require_extra
from rlnn_core.runs.algorithms import ALGORITHMS
from rlnn_core.runs.terminal import TERMINAL, printable
from rlnn_core.storage.files import writing

_MOST_BYTES = 2**20


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("convert", help="turn a TRL recipe into rlnn's settings")
    parser.add_argument("file", metavar="FILE", type=Path, help="YAML or TOML")
    parser.add_argument("--algorithm", choices=from_trl.ALGORITHMS, help="(default: by its keys)")
    parser.add_argument("--out", metavar="FILE", type=Path, help="a new TOML file (default: print)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    settings.require_training()
    recipe = _read(arguments.file)
    try:
        algorithm = arguments.algorithm or from_trl.algorithm_of(recipe)
        own, lost, needless = from_trl.converted(recipe, algorithm, ALGORITHMS[algorithm].config())
    except ConfigError as error:
        raise ConfigError(f"{arguments.file}: {error}") from None
    notes = [f"Not carried over: {key}: {why}." for key, why in lost.items()]
    notes += [f"Not needed here: {', '.join(needless)}."] * bool(needless)
    notes += ["batch_size is for one device; multiply it by the number that TRL had."]
    head = [f"Run with: rlnn train {algorithm} --config THIS_FILE", *notes]
    lines = [f"# {line}" for note in head for line in wrap(printable(note), 98)]
    text = "\n".join([*lines, "", *(f"{key} = {_toml(x)}" for key, x in own.items()), ""])
    if arguments.out is None:
        print(text, end="", file=TERMINAL.out)
        return 0
    with writing(arguments.out), arguments.out.open("x", encoding="utf-8") as file:
        file.write(text)
    print(*notes, f"rlnn train {algorithm} --config {arguments.out}", sep="\n", file=TERMINAL.out)
    return 0


def _read(path: Path) -> dict[str, object]:
    require_extra("llm", "yaml")
    import yaml

    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ConfigError(f"it is over {_MOST_BYTES:,} bytes, and so no recipe")
        if path.suffix.lower() == ".toml":
            recipe = tomllib.loads(path.read_text("utf-8-sig"))
        else:
            recipe = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {' '.join(str(error).split())}") from error
    if not isinstance(recipe, dict) or not recipe:
        raise ConfigError(f"{path} must hold keys with their values, as TRL's --config does")
    return recipe


def _toml(value: object) -> str:
    """JSON's texts, numbers and lists are TOML's too, but for one control character."""
    if isinstance(value, dict):
        pairs = (f"{_toml(key)} = {_toml(x)}" for key, x in value.items() if x is not None)
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    text = json.dumps(value, ensure_ascii=False)
    return "".join(f"\\u{ord(x):04x}" if "\x7f" <= x <= "\x9f" else x for x in text)
