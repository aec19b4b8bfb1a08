"""Rows for an environment, whose `reset` may write all or part of each prompt."""

import json

from rlnn_core.config.language import LanguageConfig
from rlnn_core.language.data import columns
from rlnn_core.language.data.examples import Example, examples_of
from rlnn_core.language.data.splits import Split
from rlnn_core.language.data.tables import read_table

SEEDS = 10_000


def read_episodes(
    source: Split, name: str, prompt_column: str | None, answer_column: str | None
) -> list[Example]:
    """Rows with one prompt and other columns are other tasks, so the whole row is the key."""
    table = read_table(source, name, columns.landmarks(prompt_column, answer_column))
    if prompt_column or table.spellings.keys() & set(columns.PROMPT_COLUMNS):
        examples = examples_of(table, prompt_column, answer_column, reports_unused=False)
    else:
        examples = [
            _blank(place, row)._replace(spellings=table.spellings) for place, row in table.rows()
        ]
    return [
        x._replace(known_key=json.dumps(x.columns, sort_keys=True, default=str)) for x in examples
    ]


def seeded_episodes(config: LanguageConfig) -> list[Example]:
    """Without data, a row is only a seed, which all the episodes of its group share."""
    seeds = range(config.seed * SEEDS, (config.seed + 1) * SEEDS)
    return [_blank(f"seed {x}", {"seed": x})._replace(known_key=str(x)) for x in seeds]


def _blank(place: str, row: dict[str, object]) -> Example:
    return Example([{"role": "user", "content": ""}], None, row, place)
