"""What every start of every replica must have in common, or a resumed stream could change."""

from typing import Any

from tprank.errors import StartupError

_CURES = {
    "version": "install the same tprank on every host",
    "fingerprint": "the model's files have changed, or differ between hosts; restore them, or serve anew",
    "kernels": "set TPRANK_INSTRUCTION_SET to a set that every host runs",
}


def identity_of(info: dict[str, Any]) -> dict[str, Any]:
    return {name: info[name] for name in _CURES}


def require_identity(expected: dict[str, Any], info: dict[str, Any]) -> None:
    for name, value in expected.items():
        if info[name] != value:
            raise StartupError(f"this replica has {name} {info[name]}, but the deployment has {value}: {_CURES[name]}")
