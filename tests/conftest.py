import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import neurosym as ns

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["NEUROSYM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """Triton's interpreter spends a third of its time on overflow checks whose results it ignores."""
    if "TRITON_INTERPRET" in os.environ and find_spec("triton"):
        from triton.runtime.interpreter import interpreter_builder

        interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("NEUROSYM_DATA"):
        pytest.skip("NEUROSYM_DATA is not set")
    return Path(os.environ["NEUROSYM_DATA"])


@pytest.fixture(params=["numba", "reference", "triton"])
def backend(request):
    """Forces each backend in turn. Triton runs on the GPU if there is one, else in its interpreter."""
    if request.param == "triton":
        pytest.importorskip("triton")
    with ns.use_backend(request.param):
        yield request.param


@pytest.fixture
def device(backend):
    return "cuda" if backend != "numba" and torch.cuda.is_available() else "cpu"


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
