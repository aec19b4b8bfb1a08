"""The peers, and the version of each that its adapter was written for."""

from dataclasses import dataclass
from importlib import import_module, metadata

from rlnn_conformance.peers.adapter import Entry
from rlnn_core.errors import ArgumentValueError, MissingExtraError, is_installed, suggestion


@dataclass(frozen=True)
class Peer:
    name: str
    package: str
    pinned: str
    needs: tuple[str, ...] = ("torch",)
    """What its adapter imports, beside the peer."""
    pip_options: str = ""

    @property
    def install(self) -> str:
        return f"pip install {self.pip_options}{self.package.replace('_', '-')}=={self.pinned}"

    def version(self) -> str:
        """That of the installed peer. Nothing of it is imported."""
        if not is_installed(self.package):
            raise MissingExtraError(
                f"{self.package} is not installed: run `{self.install}`, "
                "or name an environment that has it with --python PATH",
                name=self.package,
            )
        try:
            return metadata.version(self.package)
        except metadata.PackageNotFoundError:  # A checkout on the path.
            return "unknown"

    def entries(self) -> tuple[Entry, ...]:
        for module in self.needs:
            if not is_installed(module):
                raise MissingExtraError(
                    f"the audit of {self.name} needs {module}: run `pip install {module}`",
                    name=module,
                )
        entries: tuple[Entry, ...] = import_module(f"{__package__}.{self.name}").ENTRIES
        return entries


_ALL = (
    Peer("trl", "trl", "1.20.0"),
    Peer("verl", "verl", "0.9.1"),
    # Its dependencies need CUDA to build, and its maths needs none of them.
    Peer("openrlhf", "openrlhf", "0.11.2", pip_options="--no-deps "),
    Peer("sb3", "stable_baselines3", "2.9.2"),
    Peer("torchrl", "torchrl", "0.15.0"),
    Peer("tianshou", "tianshou", "2.1.0"),
    Peer("rlax", "rlax", "0.1.9", needs=("jax",)),
    Peer("rlox", "rlox", "1.2.0"),
)
PEERS = {peer.name: peer for peer in _ALL}


def peer_called(name: str) -> Peer:
    wanted = str(name).lower().replace("-", "_")
    for peer in _ALL:
        if wanted in (peer.name, peer.package):
            return peer
    raise ArgumentValueError(f"unknown peer {name!r}; {suggestion(wanted, PEERS)}")
