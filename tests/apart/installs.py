"""Installs rlnn as its users do, each time into a new environment outside the checkout.

installs.py                   the six installs that train, and the bare one
installs.py lowest            the lowest declared NumPy and frameworks
installs.py llm               each backend's language-model extra
installs.py hosts [EXTRA...]  each adapter's extra, on its example in the manual
installs.py extras [EXTRA...] each other extra, with an import of what it is for
"""

import json
import re
import subprocess
import sys
import tomllib
import zipfile
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[2]
FRAMEWORKS = {"torch", "jax", "mlx"}
PINNED = ["--constraint", ROOT / "constraints.txt"]
AT_THEIR_LOWEST = (*FRAMEWORKS, "numpy", "flax", "optax", "numba", "array-api-compat", "gymnasium")
# The oldest Torch cannot trace all that a NamedTuple does.
UNTRACEABLE = {
    "torch": [
        "GAE",
        "TokenGAE",
        "lambda_returns",
        "n_step_returns",
        "NStep",
        "VTrace",
        "ReinforcePlusPlus",
        "ReMax",
        "GroupAdvantage",
        "linear_log_probs",
        "linear_policy_loss",
    ]
}
# Each adapter's extra, with its framework and the heading of its example in the manual.
HOSTS = {
    "sb3": ("torch", "Stable-Baselines3"),
    "sb3-contrib": ("torch", "sb3-contrib"),
    "torchrl": ("torch", "TorchRL"),
    "trl": ("torch", "TRL"),
    "tunix": ("jax", "tunix"),
    "mlx-lm-lora": ("mlx", "mlx-lm-lora"),
    "mlx-llm": ("mlx", "mlx-lm"),
}
# Each other extra, with its frameworks and the modules that it is for.
EXTRAS = {
    "torch": ("torch", "rlnn_torch"),
    "jax": ("jax", "rlnn_jax"),
    "mlx": ("mlx", "rlnn_mlx"),
    "train": ("", "rlnn_core.control.environment"),
    "conformance": ("", "rlnn_conformance"),
    "tensorboard": ("", "tensorboardX"),
    "wandb": ("", "wandb"),
    "trackio": ("", "trackio"),
    "video": ("", "rlnn_core.control.envs.video, imageio, imageio_ffmpeg"),
    "envpool": ("", "rlnn_core.control.envs.pool"),
    "gymnax": ("jax", "rlnn_jax.gymnax_envs"),
    "onnx": ("torch", "rlnn_torch.export, onnxscript"),
    "ray": ("", "rlnn_core.dataflow.ray_executor, ray"),
    "triton": ("torch", "rlnn_torch.kernels.gpu"),
    "llm": ("", "rlnn_core.language.grpo, datasets, math_verify, transformers"),
    "llama-cpp": ("", "rlnn_core.language.serving.gguf_file, gguf"),
    "torch-llm": ("torch", "rlnn_torch.language.model, peft"),
    "jax-llm": ("jax", "rlnn_jax.language.model"),
    "qlora": ("torch", "rlnn_torch.language.model, bitsandbytes"),
}


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


@contextmanager
def installed(requirement, *options, frameworks):
    """Gives a function that runs one of the new environment's programs."""
    with TemporaryDirectory() as folder:
        run(sys.executable, "-m", "venv", "env", cwd=folder)

        def call(program, *arguments):
            return run(Path(folder, "env/bin", program), *arguments, cwd=folder)

        call("pip", "install", "--no-compile", requirement, *options)
        present = {x["name"].lower() for x in json.loads(call("pip", "list", "--format=json"))}
        assert present & FRAMEWORKS == frameworks, f"{requirement} brought {present & FRAMEWORKS}"
        yield call
    print(f"ok: {requirement}", flush=True)


def trains(call, backend):
    call("rlnn", "train", "ppo", "--env", "CartPole-v1", "--steps", 10_000, "--out", "run")
    summary = json.loads(call("python", "-c", "print(open('run/summary.json').read())"))
    assert summary["backend"] == backend
    assert summary["final_score"] > summary["initial_score"] + 20, summary


def usual(wheel):
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert all(top.startswith("rlnn_") or top.endswith(".dist-info") for top in tops), tops
    with installed(wheel, *PINNED, frameworks=set()) as call:
        script = "import numpy, rlnn_core; print(rlnn_core.aggregate(numpy.arange(3.0)))"
        assert call("python", "-c", script) == "1.0\n"
    for backend in sorted(FRAMEWORKS):
        for source in (wheel.as_uri(), f"git+file://localhost{ROOT.as_posix()}"):
            with installed(
                f"rlnn[{backend},train] @ {source}", *PINNED, frameworks={backend}
            ) as call:
                trains(call, backend)


def lowest(wheel, *backends):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for backend in backends or sorted(FRAMEWORKS):
        extras = project["optional-dependencies"]
        wanted = [*project["dependencies"], *extras[backend], *extras["train"]]
        floors = [
            x.replace(">=", "==") for x in wanted if re.split(r"[\[>]", x)[0] in AT_THEIR_LOWEST
        ]
        requirement = f"rlnn[{backend},train,conformance] @ {wheel.as_uri()}"
        with installed(requirement, *floors, frameworks={backend}) as call:
            trains(call, backend)
            known = {f"{x}.compiled*": "an old compiler" for x in UNTRACEABLE.get(backend, ())}
            (excuses := wheel.with_name("known.json")).write_text(json.dumps(known))
            call("rlnn", "conform", backend, "--examples", 3, "--expected-failures", excuses)


def llm(wheel):
    for backend in sorted(FRAMEWORKS):
        requirement = f"rlnn[{backend}-llm] @ {wheel.as_uri()}"
        with installed(requirement, *PINNED, frameworks={backend}) as call:
            settings = ["--config", ROOT / "examples/grpo_addition.toml", "eval_samples=2"]
            call(
                "rlnn",
                "train",
                "grpo",
                *settings,
                "num_generations=2",
                "--steps",
                1,
                "--out",
                "run",
            )


def example(heading):
    page = (ROOT / "docs/embedding.md").read_text()
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    blocks = re.findall(r"```py(?:thon)?\n(.*?)```", section, re.DOTALL)
    assert blocks, f"the manual has no example under {heading}"
    return "".join(blocks)


def hosts(wheel, *extras):
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    # tunix needs an older safetensors than the pinned one, and so an older transformers.
    for_tunix = [x for x in pins if x.partition("==")[0] in ("jax", "jaxlib", "flax", "optax")]
    model = wheel.with_name("model")
    # Every example that needs a model comes after TRL's, whose environment can write one.
    needs_model = {"mlx-lm-lora", "mlx-llm"} & set(extras)
    for extra in (x for x in HOSTS if not extras or x in extras or (x == "trl" and needs_model)):
        framework, heading = HOSTS[extra]
        options = for_tunix if extra == "tunix" else PINNED
        requirement = f"rlnn[{extra}] @ {wheel.as_uri()}"
        with installed(requirement, *options, frameworks={framework}) as call:
            if extra == "trl":
                find = f"import sys; sys.path.append({str(ROOT / 'tests/support')!r})"
                write = f"import tiny_models; tiny_models.write_model({str(model)!r})"
                call("python", "-c", f"{find}; {write}")
            call("python", "-c", f"MODEL = {str(model)!r}\n{example(heading)}")


def extras(wheel, *chosen):
    for extra in chosen or EXTRAS:
        framework, modules = EXTRAS[extra]
        requirement = f"rlnn[{extra}] @ {wheel.as_uri()}"
        with installed(requirement, *PINNED, frameworks=set(framework.split())) as call:
            call("python", "-c", f"import {modules}")


def main(check="usual", *arguments):
    with TemporaryDirectory() as folder:
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
        {"usual": usual, "lowest": lowest, "llm": llm, "hosts": hosts, "extras": extras}[check](
            *Path(folder).glob("*.whl"), *arguments
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
