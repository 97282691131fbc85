import gc
import os

import pytest
import torch

# Triton reads this when it is imported, which `import torch` does not do.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Tracing makes millions of objects, and looking through them so often takes 5% of the run.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run all settings, not a sample")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    is_sampled = not (torch.cuda.is_available() or item.config.getoption("exhaustive"))
    if item.get_closest_marker("slow") and is_sampled:
        pytest.skip("slow in the interpreter; --exhaustive runs it")


@pytest.fixture(autouse=True)
def fresh_state(request):
    torch.manual_seed(0)
    if not request.node.get_closest_marker("keeps_graphs"):
        torch._dynamo.reset()
    yield
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:  # This worker would take over every waiting test, and fail it.
            os._exit(1)


@pytest.fixture(scope="session", autouse=True)
def checked_accesses():
    from bounds import check_every_access

    check_every_access()


@pytest.fixture(scope="session")
def tile_packing():
    from tile_packing import register

    return register()
