"""Faults planted on purpose, to show that the suite catches them."""

from rlnn_conformance.mutants import (
    discrete,
    engines,
    functions,
    gradients,
    memory,
    networks,
    post_training,
)
from rlnn_conformance.mutants.mutant import Mutant

MUTANTS: tuple[Mutant, ...] = (
    *functions.MUTANTS,
    *discrete.MUTANTS,
    *post_training.MUTANTS,
    *gradients.MUTANTS,
    *engines.MUTANTS,
    *networks.MUTANTS,
    *memory.MUTANTS,
)
