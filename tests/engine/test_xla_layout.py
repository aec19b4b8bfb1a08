"""The compiled GAE kernel is used only where XLA's header has the layout that it reads."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import rlnn_jax as rl
from rlnn_jax.kernels.xla_layout import is_as_expected

HEADER = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()


def test_the_installed_jax_gets_the_kernel():
    assert is_as_expected(HEADER)
    x = jnp.ones((2, 8))
    lowered = jax.jit(lambda x: rl.gae(x, x, x, terminated=x < 0)).lower(x)
    assert "rlnn_gae" in lowered.as_text()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("struct XLA_FFI_Buffer {", "struct XLA_FFI_Buffer {\n  void* added;"),
        ("struct XLA_FFI_Args {", "struct XLA_FFI_Args {\n  int64_t added;"),
        ("struct XLA_FFI_CallFrame {", "struct XLA_FFI_CallFrame {\n  Unknown added;"),
        ("struct XLA_FFI_Metadata {", "struct XLA_FFI_Renamed {"),
        ("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1"),
        ("XLA_FFI_Extension_Metadata = 1", "XLA_FFI_Extension_Metadata = 12"),
    ],
)
def test_a_header_that_moves_a_field_is_noticed(old, new):
    assert old in HEADER
    assert not is_as_expected(HEADER.replace(old, new))
