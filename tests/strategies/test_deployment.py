import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.strategies.federations import local_atoms
from tests.strategies.services import Services, kill
from torch_spahm import Fused

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX process groups"),
]


def test_a_masked_deployment_outlives_a_killed_supernode(tmp_path):
    for site in range(3):
        np.save(tmp_path / f"upload-{site}", local_atoms(site))
    app = Path(__file__).with_name("deployed_app")
    with Services(tmp_path) as services:
        services.start_superlink(simulation=False)
        configs = [f"site={j} client-id='{j}' record='{tmp_path}/sent-{j}'" for j in range(3)]
        nodes = [services.start_supernode(f"site-{j}", own) for j, own in enumerate(configs)]
        run = services.start("run", "flwr", "run", app, "--stream", "-c", f"folder='{tmp_path}'")
        services.wait_until(lambda: (tmp_path / "stalled").exists() or run.poll() is not None)
        killed_id, killed = nodes[2]
        kill(killed)
        assert services.final_status(run) == "finished:completed", services.logs()

    assert f"left out node {killed_id}: error 5" in (tmp_path / "run.log").read_text()
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert [(m["num-accepted"], m["num-rejected"]) for m in metrics] == [(3, 0), (2, 1), (2, 0)]
    fused = Fused.load(tmp_path / "fused")
    assert (fused.clients, fused.lost, len(fused.counts)) == (["0", "1"], ["2"], 4)
    np.testing.assert_allclose(fused.arrays["sum"], sum(local_atoms(j).sum(0) for j in (0, 1)))
    record = (tmp_path / "sent-0").read_text()
    assert record.index("masked among 3 sites") < record.index("masked among 2 sites")
