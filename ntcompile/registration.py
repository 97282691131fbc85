from __future__ import annotations

import importlib.metadata


def register() -> None:
    """Name the backend where the package is on the path but not installed.

    Dynamo registers an installed package's entry point itself, and rejects a second registration.
    """
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="ntops"):
        from ntcompile._compat.dynamo import register_backend
        from ntcompile.backend import backend

        register_backend(backend, name="ntops")
