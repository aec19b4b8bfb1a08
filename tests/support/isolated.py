"""Running a command where it can reach nothing but loopback, if such a place can be made."""

import os
import shutil
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

# With its own process ids too, so that nothing that it starts can outlive it.
_NAMESPACE = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--mount-proc",
    "--kill-child",
]
_LOOPBACK_UP = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@cache
def _prefix():
    prefix = [*_NAMESPACE, *_LOOPBACK_UP]
    works = (
        shutil.which("unshare")
        and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    )
    return prefix if works else []


def run_isolated(*command, cwd, env=(), timeout=1500, status=0):
    """The timeout is for hangs. MLX can take minutes to build its kernels on a slow machine.

    A `status` of None is any failure.
    """
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    variables = {
        "PYTHONPATH": path,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        **dict(env),
    }
    with subprocess.Popen(
        [*_prefix(), *map(str, command)],
        cwd=cwd,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode if status is None else process.returncode == status, output[-4000:]
    return output


if __name__ == "__main__":
    sys.exit(subprocess.run([*_prefix(), *sys.argv[1:]]).returncode)
