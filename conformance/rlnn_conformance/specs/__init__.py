"""A `Spec` for every public function and class that computes on arrays."""

from rlnn_conformance.spec import Spec
from rlnn_conformance.specs import (
    advantages,
    controllers,
    discrete,
    distillation,
    distributions,
    groups,
    kl,
    policy_losses,
    preferences,
    reductions,
    returns,
    targets,
    tokens,
    value_losses,
)

_MODULES = (
    *(reductions, advantages, returns, groups, policy_losses, kl, preferences, distillation),
    *(value_losses, targets, distributions, discrete, tokens, controllers),
)

SPECS: dict[str, Spec] = {spec.name: spec for module in _MODULES for spec in module.SPECS}
