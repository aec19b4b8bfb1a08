"""Faults planted on purpose, to show that the suite catches them."""

from rlnn_conformance.mutants import engines, functions, gradients, memory, networks
from rlnn_conformance.mutants.mutant import Mutant

MUTANTS: tuple[Mutant, ...] = (
    *functions.MUTANTS,
    *gradients.MUTANTS,
    *engines.MUTANTS,
    *networks.MUTANTS,
    *memory.MUTANTS,
)
