"""An RLHF algorithm as a graph of model calls: declare it, draw it, run it."""

from rlnn_core.dataflow.calls import (
    MFCDef,
    MicroBatchSpec,
    ModelCall,
    ModelInterfaceAbstraction,
    ModelInterfaceType,
    ModelName,
    OffloadHook,
    ParamReallocHook,
)
from rlnn_core.dataflow.executor import Executor, Step
from rlnn_core.dataflow.graph import build_graph
from rlnn_core.dataflow.ray_executor import RayExecutor
from rlnn_core.dataflow.worker import Batch
from rlnn_core.errors import GraphError, WorkerError

__all__ = [
    "Batch",
    "Executor",
    "GraphError",
    "MFCDef",
    "MicroBatchSpec",
    "ModelCall",
    "ModelInterfaceAbstraction",
    "ModelInterfaceType",
    "ModelName",
    "OffloadHook",
    "ParamReallocHook",
    "RayExecutor",
    "Step",
    "WorkerError",
    "build_graph",
]
