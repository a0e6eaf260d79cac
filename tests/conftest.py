import gc
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

from tests.pretend_gpu import PretendGPU

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    MPLBACKEND="Agg",
    OMP_NUM_THREADS="1",  # for subprocesses
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers(config):
    """Named files run in this process, since a few do not repay a worker's imports."""
    return 0 if config.option.file_or_dir else min(os.cpu_count() or 1, 4)


@pytest.fixture(scope="session", autouse=True)
def _lean_process():
    """One thread, as there is a worker on every core, and no sweeps over the imported libraries."""
    gc.freeze()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each device in turn. Where there is no GPU, a stand-in takes its place."""
    is_pretended = request.param == "cuda" and not torch.cuda.is_available()
    with PretendGPU() if is_pretended else nullcontext():
        yield torch.device(request.param)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("TORCH_SPAHM_DATA")
    if not folder:
        pytest.skip("needs real data: set TORCH_SPAHM_DATA to the folder that holds it")
    return Path(folder)
