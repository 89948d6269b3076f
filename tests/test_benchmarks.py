"""The benchmarks' hand-written peers do the same job as gaussjax. Nothing is timed."""

import json

import pytest

import gaussjax as gj
from benchmarks import timing
from benchmarks.__main__ import main
from benchmarks.cases import CASES, Case


@pytest.fixture(autouse=True)
def _no_timing(monkeypatch):
    monkeypatch.setattr(timing, "median_seconds", lambda call: 1.0)


def test_every_case_agrees_with_its_peers_and_is_reported(tmp_path):
    report, plot = tmp_path / "results.json", tmp_path / "results.png"
    options = "--cases core algebra --sizes 5 --batch 3 --backends library --megabytes 1"
    main([*options.split(), "--json", str(report), "--plot", str(plot)])
    assert [result["case"] for result in json.loads(report.read_text())["results"]] == list(CASES)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_wrong_answer_stops_the_run(monkeypatch):
    monkeypatch.setitem(CASES, "log_prob", Case("cov", gj.linalg.inverse, lambda p, a: a))
    with pytest.raises(AssertionError, match="log_prob at d = 5 against JAX"):
        main(["--cases", "log_prob", "--sizes", "5", "--batch", "3", "--megabytes", "1"])
