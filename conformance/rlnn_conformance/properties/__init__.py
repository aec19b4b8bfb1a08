"""The promises: of every function with the right traits, of an engine, and of a runtime."""

from rlnn_conformance.properties import (
    action_masks,
    arrays,
    edges,
    engine,
    gradients,
    loops,
    memory,
    networks,
    state,
    structure,
    training,
    transforms,
    values,
)
from rlnn_conformance.running.check import properties_of

PROPERTIES = properties_of(
    values, gradients, edges, action_masks, structure, state, arrays, transforms
)
ENGINE_PROPERTIES = properties_of(engine, loops)
RUNTIME_PROPERTIES = properties_of(training)
NETWORK_PROPERTIES = properties_of(networks)
MEMORY_PROPERTIES = properties_of(memory)
