import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    MPLBACKEND="Agg",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("TORCH_SPAHM_DATA")
    if not folder:
        pytest.skip("needs real data: set TORCH_SPAHM_DATA to the folder that holds it")
    return Path(folder)
