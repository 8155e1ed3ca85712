import json
import sys
from pathlib import Path

import pytest
from support.command import kirigemm
from support.fake_gpu import FakeGpu

from kirigemm import __version__, hardware

INFO = (sys.executable, "-m", "kirigemm", "info")


def test_gpus_lists_every_profile_with_its_evidence():
    profiles = [hardware.profile(name) for name in hardware.profile_names()]
    listed = kirigemm("gpus", "--json").json()
    assert [(gpu["name"], gpu["evidence"]) for gpu in listed] == [(gpu.name, gpu.evidence) for gpu in profiles]
    for line, gpu in zip(kirigemm("gpus").stdout.splitlines()[2:], profiles, strict=True):
        assert line.startswith(gpu.name)
        assert gpu.evidence in line


def test_gpus_lists_stored_profiles_and_warns_of_a_damaged_one(tmp_path, monkeypatch):
    monkeypatch.setenv("KIRIGEMM_PROFILE_DIR", str(tmp_path))
    (tmp_path / "mine.toml").write_text(kirigemm("gpus", "h200", "--toml", "--set", "sm_count=100").stdout)
    (tmp_path / "damaged.toml").write_text("version = 1")
    outcome = kirigemm("gpus", "--json")
    mine = outcome.json()[-1]
    assert (mine["name"], mine["sm_count"], mine["evidence"]) == ("mine", 100, "datasheet")
    assert "damaged.toml: arch, sm_count" in outcome.stderr


def test_gpus_describes_one_card_with_its_origins():
    lines = [line.split() for line in kirigemm("gpus", "MI300X", "--set", "dram_gb_per_s=6000").stdout.splitlines()]
    assert ["dram_gb_per_s", "6000", "a", "what-if"] in lines
    assert ["bf16", "1,307.4", "2,614.9", "16x16x16", "32x32x8"] in lines


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("h200", "--set", "sm_count"), "FIELD=VALUE"),
        (("h200", "--set", ""), "FIELD=VALUE"),
        (("h200", "--set", "sms=1"), "Unknown field 'sms'"),
        (("--toml",), "need a card"),
        (("h200", "--toml", "--json"), "not both"),
    ],
)
def test_gpus_refuses(arguments, reason):
    assert reason in kirigemm("gpus", *arguments).error()


def test_info_describes_each_card():
    machine = FakeGpu(devices=2)
    facts = json.loads(machine.run(*INFO, "--json").stdout)
    assert [(device["arch"], device["profile"]) for device in facts["devices"]] == [("sm_90", "h200")] * 2
    assert (facts["backend"], facts["missing"]) == ("cuda", {})
    assert "132 SMs" in machine.run(*INFO).stdout.splitlines()[-1]


@pytest.mark.parametrize(("machine", "what"), [(FakeGpu(vendor=None), "backend"), (FakeGpu(), "device 0")])
def test_info_says_what_is_missing_and_succeeds(machine, what, tmp_path):
    (tmp_path / "nvidia-h200-132sm.toml").write_text("damaged")
    env = {"KIRIGEMM_CACHE_DIR": "/[bold]cache", "KIRIGEMM_PROFILE_DIR": str(tmp_path)}
    reason = json.loads(machine.run(*INFO, "--json", env=env).stdout)["missing"][what]
    assert reason in machine.run(*INFO, env=env).stdout


def test_info_mgpu_prints_the_path_alone_and_touches_no_driver(fake_gpu):
    run = fake_gpu.run(*INFO, "--mgpu")
    library = Path(run.stdout.removesuffix("\n"))
    assert (library.name, library.is_file(), run.stderr, run.calls()) == ("libmgpu.so", True, "", [])
    assert kirigemm("info", "--mgpu", "--json").json() == {"mgpu": str(library)}


def test_version_and_help():
    assert kirigemm("--version").stdout == f"kirigemm {__version__}\n"
    assert all(command in kirigemm().stdout for command in ("select", "explain", "gpus", "info", "bench"))
    assert "x[M, K] @ w[N, K].T" in kirigemm("select", "--help").stdout


def test_an_unknown_command_gives_one_line():
    assert "'[/b]'" in kirigemm("[/b]").error()
