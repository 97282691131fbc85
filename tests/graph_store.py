"""Save Dynamo's graphs as they are, for tests of which one a restart is served."""

import contextlib
import tempfile
from unittest import mock

from ntcompile._compat import artifacts
from ntcompile.generation import runner
from ntcompile.generation.adapters import models

# A file holds only a graph's place in this list, so no other process may read it.
_GRAPHS = []
FOLDER = tempfile.TemporaryDirectory()


def _serialise(run):
    _GRAPHS.append(run)
    return len(_GRAPHS) - 1


@contextlib.contextmanager
def saving_traces(folder=FOLDER.name):
    with (
        mock.patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=str(folder)),
        mock.patch.multiple(
            artifacts,
            can_serialise=lambda _: True,
            serialise=_serialise,
            deserialise=_GRAPHS.__getitem__,
        ),
    ):
        yield


def restart():
    """Forget all that this process compiled, and all that it learnt of models."""
    runner._compiled.cache_clear()
    models._MEMORIES.clear()
