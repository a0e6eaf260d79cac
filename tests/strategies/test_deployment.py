import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.strategies.federations import HELD, TRUTH, arrays_of, content, local_atoms, plain_app
from tests.strategies.services import Services, kill
from torch_spahm.strategies import SPAHMStrategy, simulate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX process groups"),
]


def test_a_deployment_outlives_a_killed_supernode(tmp_path):
    for site in range(3):
        for server_round in (1, 2):
            np.save(tmp_path / f"upload-{site}-{server_round}", local_atoms(site, server_round))
    app = Path(__file__).with_name("deployed_app")
    with Services(tmp_path) as services:
        services.start_superlink(simulation=False)
        nodes = [services.start_supernode(f"site-{site}", f"site={site}") for site in range(3)]
        run = services.start("run", "flwr", "run", app, "--stream", "-c", f"folder='{tmp_path}'")
        services.wait_until(lambda: (tmp_path / "stalled").exists() or run.poll() is not None)
        killed_id, killed = nodes[2]
        kill(killed)
        assert services.final_status(run) == "finished:completed", services.logs()

    assert f"left out node {killed_id}: error 5" in (tmp_path / "run.log").read_text()
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert [(m["num-accepted"], m["num-rejected"]) for m in metrics] == [(3, 0), (2, 1)]

    absent = plain_app(lambda j, r: None if (j, r) == (2, 2) else content(local_atoms(j, r)))
    expected = arrays_of(simulate(SPAHMStrategy(), absent, 3, num_rounds=2))["atoms"]
    for site in range(2):
        with np.load(tmp_path / f"received-{site}.npz") as received:
            np.testing.assert_allclose(received["atoms"], expected, atol=1e-9)
            np.testing.assert_allclose(
                expected[received["assignment"]], TRUTH[HELD[site]], atol=0.4
            )
