"""Faults in the distributions with action masks or several parts."""

from rlnn_conformance.mutants.mutant import Mutant

MUTANTS = (
    Mutant(
        "an action mask is added to the logits",
        "masked-value-leak",
        "discrete:_among_legal",
        "call.xp.where(legal, kept, -math.inf)",
        "call.variable('logits', allow='finite or -inf') + call.xp.where(legal, call.xp.zeros_like(kept), -math.inf)",
        "MaskedCategorical.ruled_out_logits_change_nothing",
    ),
    Mutant(
        "a choice is ruled out by a finite logit",
        "masked-value-leak",
        "discrete:_among_legal",
        "kept, -math.inf",
        "kept, -1e9",
        "MaskedCategorical",
    ),
    Mutant(
        "from_flat drops its action mask",
        "masked-value-leak",
        "discrete:MultiCategorical.from_flat",
        "cls(call.result(table), call.result(flags))",
        "cls(call.result(table))",
        "MultiCategorical",
    ),
    Mutant(
        "a short part is padded with logits of 0",
        "masked-value-leak",
        "discrete:_by_part",
        " - math.inf",
        "",
        "MultiCategorical",
    ),
    Mutant(
        "the parts' log-probs are averaged",
        "loss-normaliser",
        "discrete:_total",
        "call.xp.sum",
        "call.xp.mean",
        "MultiCategorical",
    ),
    Mutant(
        "a switch's logit is that of off",
        "wrong-formula",
        "discrete:Bernoulli.as_choices",
        "[call.xp.zeros_like(on), on]",
        "[on, call.xp.zeros_like(on)]",
        "Bernoulli",
    ),
    Mutant(
        "a switch gets half its gradient",
        "gradient-routing",
        "discrete:Bernoulli.as_choices",
        "[call.xp.zeros_like(on), on]",
        "[call.engine.stop_gradient(-on / 2).clamp(max=1e30), on / 2]",
        "Bernoulli.gradients_match_oracle",
    ),
)
