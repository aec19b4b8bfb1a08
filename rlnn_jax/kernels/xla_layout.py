"""Where XLA's foreign function interface keeps what the handler reads.

XLA ships its C header, and calls that interface stable. The handler is used only if the header of
the installed version puts every field where it looks.
"""

import re
import struct

API_MINOR = 1
"""The version that the handler says it was made for."""
EXTENSION, ARGUMENTS, RESULTS = 1, 9, 14
DATA, RANK, DIMS = 3, 4, 5
METADATA_KIND, METADATA = 1, 3
"""Offsets are in 8-byte words, but for the next two, which are in 4-byte ones."""
VERSION, TRAITS = 6, 8

_EXPECTED = {
    "CallFrame": {
        "extension_start": 8 * EXTENSION,
        "args.args": 8 * ARGUMENTS,
        "rets.rets": 8 * RESULTS,
    },
    "Buffer": {"data": 8 * DATA, "rank": 8 * RANK, "dims": 8 * DIMS},
    "Metadata_Extension": {"extension_base.type": 8, "metadata": 8 * METADATA},
    "Metadata": {
        "api_version.major_version": 4 * VERSION,
        "api_version.minor_version": 4 * VERSION + 4,
        "traits": 4 * TRAITS,
    },
}
_SIZES = {"size_t": 8, "int64_t": 8, "int": 4, "XLA_FFI_Handler_Traits": 4}


def is_as_expected(header: str) -> bool:
    text = re.sub(r"//.*", "", header)
    facts = (
        r"#define XLA_FFI_API_MAJOR 0\s",
        rf"XLA_FFI_Extension_Metadata = {METADATA_KIND}\b",
        r"typedef uint32_t XLA_FFI_Handler_Traits;",
    )
    if struct.calcsize("P") != 8 or not all(re.search(fact, text) for fact in facts):
        return False
    return all(own.items() <= _layout(text, name)[0].items() for name, own in _EXPECTED.items())


def _layout(text: str, name: str) -> tuple[dict[str, int], int | None]:
    """Each field's offset, as far as their types are known, and the whole size if all are."""
    found = re.search(rf"struct XLA_FFI_{name} \{{([^{{}}#]*)\}}", text)
    offsets: dict[str, int] = {}
    end = 0
    for field in found[1].split(";")[:-1] if found else [""]:
        if not (parts := re.fullmatch(r"\s*(?:const |struct )*(\w+)([\s*]+)(\w+)\s*", field)):
            return offsets, None
        kind, inner = parts[1], dict[str, int]()
        size = (
            8
            if "*" in parts[2]
            else 4
            if re.search(rf"enum \{{[^}}]*\}} {kind};", text)
            else _SIZES.get(kind)
        )
        if size is None:
            inner, size = _layout(text, kind.removeprefix("XLA_FFI_"))
        start = end + -end % min(size or 8, 8)
        offsets |= {parts[3]: start, **{f"{parts[3]}.{k}": start + x for k, x in inner.items()}}
        if size is None:
            return offsets, None
        end = start + size
    return offsets, end + -end % 8
