"""rlnn on MLX: `import rlnn_mlx as rl`."""

import typing as _typing

from rlnn_core.errors import require_extra as _require_extra

_require_extra("mlx", "mlx")

from rlnn_core import backend_api as _backend_api
from rlnn_mlx.engine import ENGINE as ENGINE

if _typing.TYPE_CHECKING:
    from rlnn_core.api import *
    from rlnn_core.bound_api import *
    from rlnn_core.bound_learners import *
    from rlnn_core.learner_api import *

_backend_api(ENGINE, module=__name__)
