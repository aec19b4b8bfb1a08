"""Faults in the memory layers, in BLEU, and in the rates of a model's parts."""

from rlnn_conformance.mutants.mutant import Mutant

_WRITE = "rlnn_core.memory_rl.layers:MemoryAttention._written"
_NORM = "rlnn_core.memory_rl.norms:Norm.__call__"

MUTANTS = (
    Mutant(
        "padding is written into the memory",
        "masked-value-leak",
        _WRITE,
        "None if counted is None else counted[:, None, :]",
        "None",
        "memory",
    ),
    Mutant(
        "the memory's gate is the wrong way round",
        "wrong-formula",
        _WRITE,
        "share * update + (1 - share) * memory",
        "share * memory + (1 - share) * update",
        "memory",
    ),
    Mutant(
        "a running RMS moves in evaluation",
        "config-mismatch",
        _NORM,
        "training and STATISTIC in held",
        "STATISTIC in held",
        "memory",
    ),
    Mutant(
        "a norm's RMS is held constant",
        "gradient-routing",
        _NORM,
        "_rms(engine, x)",
        "_rms(engine, engine.stop_gradient(x))",
        "memory",
    ),
    Mutant(
        "BLEU counts a repeated n-gram each time",
        "wrong-formula",
        "bleu:_matches",
        "occurrence <= how_many(shared)",
        "how_many(shared) > 0",
        "bleu",
    ),
    Mutant(
        "every module trains at the full rate",
        "config-mismatch",
        "rlnn_core.runtime.contract:rate_factor",
        "1.0 if factors is None else",
        "1.0 if True else",
        "runtime",
    ),
)
