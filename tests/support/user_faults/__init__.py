"""Functions as users write them in PyTorch, each with one silent fault.

The faults are model-written, without sight of the conformance suite's generators. The two sets
share none, so one can guide work on `check_function` while the other measures it.
"""

from user_faults.fault import Fault
from user_faults.first_set import FIRST_SET
from user_faults.second_set import SECOND_SET

__all__ = ["FIRST_SET", "SECOND_SET", "Fault"]
