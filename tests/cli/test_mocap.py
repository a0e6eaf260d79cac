import json

import numpy as np
import pytest

from tests.datasets.mocap_files import recordings, write_csv, write_matlab


def results(folder):
    return json.loads((folder / "results.json").read_text())


def test_the_study_on_made_up_recordings(cli, tmp_path):
    data = write_matlab(tmp_path / "mocap6.mat", recordings())
    outcome = cli("mocap", "--data", data, "--restarts", 2, "--out", "out")
    assert outcome.status == 0
    assert "560 frames of 3 actions, in 4 sequences by 2 subjects" in outcome.out
    methods = results(tmp_path / "out")["methods"]
    assert set(methods) > {"spahm", "local", "kmeans-matching", "joint"}
    assert all(name in outcome.out and scores["seconds"] > 0 for name, scores in methods.items())
    assert methods["spahm"]["num_states"] == 3
    assert max(methods["spahm"]["hamming"], methods["joint"]["hamming"]) < 0.02
    assert methods["local"]["hamming"] == pytest.approx(0.25, abs=0.02)
    assert methods["local"]["hamming_own"] < 0.02
    assert (tmp_path / "out" / "segmentations.png").stat().st_size > 0


def test_the_beta_process_hmm_is_traced(cli, tmp_path):
    data = write_matlab(tmp_path / "mocap6.mat", recordings())
    options = ["--methods", "bp-hmm,bp-hmm-prior", "--iterations", 20, "--out", "out"]
    assert cli("mocap", "--data", data, *options).status == 0
    methods = results(tmp_path / "out")["methods"]
    assert methods["bp-hmm"]["hamming"] < 0.02
    assert methods["bp-hmm"]["log_joint"] >= methods["bp-hmm-prior"]["log_joint"]
    assert {path.stem for path in (tmp_path / "out").glob("*.png")} > {"traces", "behaviours"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "hmm"], "Expected methods among"),
        (["--noise-prior", "big"], "'learned' or a positive number for --noise-prior"),
        (["--noise-prior", "learned"], "Subject 7: expected at least 2 frames"),
        (["--data", "absent"], "absent does not exist"),
    ],
)
def test_mistakes_end_in_one_line(cli, tmp_path, arguments, message):
    data = write_csv(tmp_path / "csv", recordings(2) | {"7_01": (np.ones((1, 12)), [1])})
    outcome = cli("mocap", "--data", data, *arguments)
    assert outcome.status == 1
    assert message in outcome.err
    assert outcome.err.count("\n") == 1


@pytest.mark.slow
def test_fusing_helps_on_the_real_sequences(cli, tmp_path, real_data):
    options = ["--methods", "spahm,local", "--out", "out"]
    assert cli("mocap", "--data", real_data / "mocap6", *options).status == 0
    methods = results(tmp_path / "out")["methods"]
    assert methods["spahm"]["hamming"] < methods["local"]["hamming"]
    assert methods["spahm"]["ari"] > methods["local"]["ari"]
