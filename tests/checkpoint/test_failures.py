import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from support.checkpoints import INDEX, LLAMA, QUERY, UP, contents, random_tensors, refusal, write_file, write_folder
from support.command import kirigemm

from kirigemm import sparse
from kirigemm.checkpoint import bands

# Runs the command, and does something to it once a part of the output is written.
DISTURBED = """
import os, resource, signal, sys
from kirigemm.checkpoint import pruning
from kirigemm.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
prune_tensor = pruning.prune_tensor
def disturbed(*arguments):
    {}
    return prune_tensor(*arguments)
pruning.prune_tensor = disturbed
sys.exit(main())
"""


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "in", random_tensors(LLAMA), shards=2)


@pytest.fixture(params=["file", "folder"])
def source(request, tmp_path):
    write = write_file if request.param == "file" else write_folder
    return write(tmp_path / "in", random_tensors(LLAMA))


def before_each_prune(monkeypatch, action):
    prune = sparse.prune

    def disturbed(w, *arguments, **options):
        if w.size:
            action()
        return prune(w, *arguments, **options)

    monkeypatch.setattr(sparse, "prune", disturbed)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("in", "is IN or lies inside it"),
        ("in/out", "is IN or lies inside it"),
        ("link/out", "is IN or lies inside it"),
        ("empty/../in/out", "is IN or lies inside it"),
        ("empty", "exists already"),
        ("broken", "exists already"),
        ("absent/out", "folder must exist"),
    ],
)
def test_wrong_outputs(source, tmp_path, target, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "broken").symlink_to("nowhere")
    assert message in refusal(source, target=tmp_path / target)


def test_wrong_inputs(folder, tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "Give its folder" in refusal(folder / INDEX)
    assert "not a safetensors file" in refusal(folder / "config.json")
    assert "no .safetensors file" in kirigemm("prune", tmp_path, tmp_path.parent / "never-written").error()


@pytest.mark.parametrize("length", [0, 5, 40, -1])
@pytest.mark.parametrize("name", ["model-1.safetensors", INDEX])
def test_truncated_files(folder, name, length):
    (folder / name).write_bytes((folder / name).read_bytes()[:length])
    assert f"{name} is truncated" in refusal(folder)


def test_a_header_that_disagrees_with_its_data(tmp_path):
    source = write_file(tmp_path / "in", random_tensors(LLAMA))
    source.write_bytes(source.read_bytes().replace(b"[24,8]", b"[24,9]"))
    assert "damaged" in refusal(source)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: "../outside.safetensors"}, "points outside"),
        ({UP: "{}/outside.safetensors"}, "points outside"),
        ({UP: "model-9.safetensors"}, "is missing"),
        ({UP: "model-1.safetensors"}, "does not hold it"),
        ({UP: None}, "which holds it"),
        (dict.fromkeys(LLAMA), "no weight_map"),
    ],
)
def test_inconsistent_indexes(folder, tmp_path, changes, message):
    write_file(tmp_path / "outside.safetensors", random_tensors({UP: (24, 8)}))
    files = json.loads((folder / INDEX).read_text())["weight_map"] | changes
    files = {name: file.format(tmp_path) for name, file in files.items() if file}
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("nowhere"), "broken link"),
        (lambda path: path.symlink_to("."), "link to a folder"),
    ],
)
def test_entries_that_cannot_be_copied(folder, make, message):
    make(folder / "odd")
    assert message in refusal(folder)


@pytest.mark.parametrize("dtype", ["BF16", "F32"])
def test_nan_is_named_and_leaves_nothing(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(bands, "BAND_ELEMENTS", 64)
    tensors = random_tensors(LLAMA, dtype)
    tensors[UP][21, 6] = np.nan
    outcome = kirigemm("prune", write_folder(tmp_path / "in", tensors), tmp_path / "out")
    assert (outcome.status, outcome.stdout, os.listdir(tmp_path)) == (2, "", ["in"])
    assert UP in outcome.stderr.splitlines()[-1]
    assert "NaN at row 21, column 6" in outcome.stderr


@pytest.mark.parametrize(
    ("disturbance", "status"),
    [
        *(
            (f"signal.raise_signal({number})", 128 + number)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        ),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))", 1),  # writes then fail, as on a full disk
    ],
)
def test_a_run_that_is_cut_short_leaves_nothing(source, tmp_path, disturbance, status):
    before = contents(tmp_path)
    command = [sys.executable, "-c", DISTURBED.format(disturbance), "prune", source, tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, contents(tmp_path)) == (status, "", before)
    assert "Traceback" not in done.stderr
    assert ("out was not written" in done.stderr) == (status == 1)


def test_too_little_space_is_refused_before_writing(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "has 100 free" in kirigemm("prune", source, tmp_path / "out").error(status=1)


def test_an_output_that_appears_during_the_run_is_kept(source, tmp_path, monkeypatch):
    before_each_prune(monkeypatch, lambda: (tmp_path / "out").write_text("theirs"))
    assert "exists already" in kirigemm("prune", source, tmp_path / "out").stderr
    assert ((tmp_path / "out").read_text(), sorted(os.listdir(tmp_path))) == ("theirs", ["in", "out"])


def test_an_input_that_shrinks_during_the_run(tmp_path, monkeypatch):
    source = write_file(tmp_path / "in", random_tensors({UP: (24, 8), QUERY: (8, 8)}))
    before_each_prune(monkeypatch, lambda: os.truncate(source, 10))
    assert "became shorter" in kirigemm("prune", source, tmp_path / "out").stderr
    assert os.listdir(tmp_path) == ["in"]
