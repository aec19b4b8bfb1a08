"""llama.cpp's server on loopback. As a program, it runs a command beside one.

    python tests/apart/llama_server.py COMMAND...

The command gains the settings `sampler_url` and `sampler_folder`.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

# It would keep the cache in 16 bits, and look for models in the user's own folders.
FLAGS = ["--host", "127.0.0.1", "--offline", "--no-ui", "--no-models-autoload", "--cache-ram", "0"]
FLAGS += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "4096", "-np", "16"]


class LlamaServer:
    def __init__(self, scratch):
        self._scratch, self.folder = Path(scratch), Path(scratch, "models")
        self.folder.mkdir()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.settings = {"sampler_url": f"http://127.0.0.1:{self._port}"}
        self.settings["sampler_folder"] = str(self.folder)
        self.start()

    def start(self):
        program, threads = os.environ["LLAMA_SERVER"], os.environ.get("OMP_NUM_THREADS", "2")
        own = ["--port", str(self._port), "--models-dir", self.folder, "-t", threads]
        homes = dict.fromkeys(("LLAMA_CACHE", "HF_HOME"), str(self._scratch / "cache"))
        with (self._scratch / "server.log").open("a") as log:
            self._process = subprocess.Popen(
                [program, *FLAGS, *own],
                env={**os.environ, **homes},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        while self._process.poll() is None:
            with socket.socket() as link:
                if not link.connect_ex(("127.0.0.1", self._port)):
                    return
            time.sleep(0.1)
        raise RuntimeError((self._scratch / "server.log").read_text()[-2000:])

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, closing(LlamaServer(scratch)) as server:
        settings = [f"{name}={x}" for name, x in server.settings.items()]
        sys.exit(subprocess.run([*sys.argv[1:], *settings]).returncode)
