"""A vector environment as the collector takes it, and a policy for it."""

import numpy as np

from rlnn_core.control.envs.actions import ActionDecoder
from rlnn_core.control.envs.observations import ObservationEncoder
from rlnn_core.control.envs.stepping import Stepper


def stepper(envs):
    encode = ObservationEncoder(envs.single_observation_space)
    return Stepper(envs, encode, ActionDecoder(envs.single_action_space))


def stay(observations):
    return np.zeros(len(observations), int), None
