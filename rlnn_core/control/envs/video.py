"""An episode as a video file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rlnn_core.control.envs.vector import Vector
from rlnn_core.errors import ArgumentValueError, EnvError, RlnnError, require_extra
from rlnn_core.storage.files import writing

_USUAL_FPS = 30
_OPTIONS: dict[str, dict[str, Any]] = {".mp4": {"macro_block_size": 2}, ".gif": {"loop": 0}}


def require_video(path: Path) -> None:
    if path.suffix.lower() not in _OPTIONS:
        raise ArgumentValueError(f"video must be a file that ends in .mp4 or .gif, got {path}")
    require_extra("video", "imageio", "imageio_ffmpeg")


@contextmanager
def recording(envs: Vector, path: Path) -> Iterator[Callable[[], None]]:
    """Yields a function that adds the first copy's present picture."""
    import imageio.v2 as imageio

    fps, kind = envs.metadata.get("render_fps") or _USUAL_FPS, path.suffix.lower()
    pace: dict[str, Any] = {"fps": fps} if kind == ".mp4" else {"duration": 1000 / fps}
    partial = path.absolute().with_name(f".{path.stem}.partial{kind}")
    with writing(path):
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    try:
        with imageio.get_writer(partial, **pace, **_OPTIONS[kind]) as writer:
            yield lambda: writer.append_data(_frame(envs))
        with writing(path):
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _frame(envs: Vector) -> np.ndarray:
    try:
        frames = envs.render()
    except RlnnError:
        raise
    except Exception as error:
        raise EnvError(f"the environment cannot draw itself for a video: {error!r}") from error
    if frames is None or np.ndim(frames[0]) != 3:
        raise EnvError(
            "the environment drew no picture for the video; make it with "
            "render_mode='rgb_array', or give its factory a render_mode parameter"
        )
    return np.asarray(frames[0], np.uint8)
