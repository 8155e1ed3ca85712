"""`kirigemm forecast` and `kirigemm precompile`."""

import csv
import html
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import kirigemm
from support.workload_files import LLAMA_8B, saved

import kirigemm as kg
from kirigemm import hardware, jit
from kirigemm.kernels import hopper
from kirigemm.workloads import forecast, read

ROOT = Path(__file__).parents[2]
MIXED = (
    "name,m,n,k,batch,dtype,count\nup,16,4096,4096,1,bf16,3\nlow,16,4096,4096,1,fp8,4\nheads,16,4096,4096,5,bf16,1\n"
)
NAME = "=1+1 </td><script>document.title='run'</script><img src=x> [red]"


def test_priced_rows_are_the_models_and_the_others_keep_their_share(tmp_path):
    result = kirigemm("forecast", saved(tmp_path, MIXED), "--gpu", "h200", "--gpu", "h100-sxm", "--json").json()
    up, low, heads = result["gemms"][:3]
    dense, sparse = (kg.select(kg.Problem(16, 4096, 4096, sparse=each), "h200") for each in (False, True))
    assert [up[key] for key in ("m", "n", "k", "batch", "dtype", "count", "gpu")] == [
        16,
        4096,
        4096,
        1,
        "bf16",
        3,
        "h200",
    ]
    assert (up["latency_us"], up["bound"], up["config"]) == (dense.latency_us, dense.bound, str(dense.config))
    assert up["sparse_gain"] == dense.latency_us / sparse.latency_us
    assert (low["latency_us"], low["not_priced"], low["flops_share"]) == (None, "no kernel for fp8", 4 / 12)
    assert (heads["latency_us"], heads["not_priced"], heads["flops_share"]) == (None, "no kernel for a batch", 5 / 12)
    h200, h100 = result["totals"]
    assert (h200["total_us"], h200["priced_flops_share"]) == (3 * dense.latency_us, 3 / 12)
    assert (h100["evidence"], h100["median_error"]) == ("datasheet", None)
    assert h100["total_us"] > h200["total_us"]


def test_the_table_tells_what_it_does_not_price_or_list(tmp_path):
    text = kirigemm("forecast", saved(tmp_path, MIXED), "--top", 1).stdout
    assert re.search(r"heads .* 41\.7% +no kernel for a batch", text)
    assert "And 1 more, with 33.3% of the FLOPs" in text
    assert "h100-sxm: kirigemm's Hopper kernels; evidence: datasheet. The error on this card has not been" in text


def test_another_type_is_priced_only_on_request(tmp_path):
    path = saved(tmp_path, "m,n,k,dtype,bias,w_layout\n8,64,64,fp32,true,kn\n")
    assert forecast(path, "h200").totals[0].total_us is None
    assert "no kernel for fp32" in forecast(path).to_html()
    (row,) = forecast(path, "h200", dtype="fp16").gemms
    assert (row.dtype, row.not_priced, row.left_out) == ("fp16", None, "bias, copy of w")


@pytest.mark.parametrize(
    ("tokens", "prefix"),
    [
        pytest.param(1, "", marks=pytest.mark.xfail(strict=True, reason="the model's time is 8.2% too short")),
        *((tokens, "") for tokens in (64, 2048)),
        *((tokens, "sparse_") for tokens in (1, 64, 2048)),
    ],
)
def test_llamas_layers_are_within_8_percent_of_their_timings(tmp_path, tokens, prefix):
    with (ROOT / "timings/h200-peers.csv").open() as file:
        timed = {(int(row["m"]), int(row["n"]), int(row["k"])): row for row in csv.DictReader(file)}
    rows = forecast(read(saved(tmp_path, LLAMA_8B), tokens=tokens), "h200").gemms
    layers = [row for row in rows if row.name != "lm_head"]  # which has not been timed
    measured_us = sum(float(timed[row.m, row.n, row.k][f"{prefix or 'dense_'}us"]) * row.count for row in layers)
    predicted_us = sum(getattr(row, f"{prefix}latency_us") * row.count for row in layers)
    assert predicted_us == pytest.approx(measured_us, rel=0.08)


def test_the_stated_error_is_the_published_one(tmp_path):
    (total,) = forecast(saved(tmp_path, MIXED), "h200").totals
    line = f"predicted time | {total.median_error:.1%} | {total.sparse_median_error:.1%} |"
    assert line in (ROOT / "docs/performance.md").read_text()


def test_names_stay_text(tmp_path):
    path = saved(tmp_path, [{"name": f"{NAME}\x1b\ud800", "m": 1, "n": 64, "k": 64}])
    outcome = kirigemm(
        "forecast", path, "--gpu", "h200", "--csv", tmp_path / "out.csv", "--html", tmp_path / "out.html"
    )
    assert NAME in outcome.stdout
    assert "\x1b" not in outcome.stdout
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert row["name"].rstrip() == f"'{NAME}"
    page = (tmp_path / "out.html").read_text()
    assert html.escape(NAME, quote=False) in page
    assert not re.search("<(script|img|link)", page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize("width", [500, 1400])
def test_the_report_in_a_browser(tmp_path, width):
    shapes = [{"name": NAME, "m": 1, "n": 1, "k": 1}, *([2**i, 4096, 512 * i] for i in range(1, 15))]
    page = forecast(saved(tmp_path, shapes)).to_html()
    probe = """<script>onload = () => {
        const charts = [...document.querySelectorAll("svg")];
        const clipped = charts.flatMap(chart => [...chart.children].filter(part => {
            const a = part.getBoundingClientRect(), b = chart.getBoundingClientRect();
            return a.left < b.left - 1 || a.right > b.right + 1 || a.top < b.top - 1 || a.bottom > b.bottom + 1;
        }));
        const root = document.documentElement;
        document.body.textContent = [charts.filter(chart => chart.clientHeight > 100).length, clipped.length,
            root.scrollWidth > root.clientWidth, document.images.length, document.title].join();
    }</script>"""
    # The page's policy would block the probe, and would hide a script that came from a name.
    path = saved(tmp_path, page.replace("Content-Security-Policy", "none") + probe, "report.html")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    command = ["chromium", *flags.split(), *["--no-sandbox"] * (os.geteuid() == 0), f"--window-size={width},900"]
    command += [f"--user-data-dir={tmp_path / 'browser'}", "--dump-dom", path.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<body>6,0,false,0,Forecast for workload</body>" in shown


def test_a_name_outside_the_terminals_encoding_is_escaped(tmp_path):
    command = [sys.executable, "-m", "kirigemm", "forecast", saved(tmp_path, "name,m,n,k\n層,1,64,64\n")]
    assert b"\\u5c64" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_wrong_arguments_leave_the_file_alone(tmp_path):
    path = saved(tmp_path, MIXED)
    assert "would overwrite" in kirigemm("forecast", path, "--csv", path).error()
    assert "folder that exists" in kirigemm("forecast", path, "--html", tmp_path / "no" / "x").error()
    assert "Unknown GPU" in kirigemm("forecast", path, "--gpu", "h2000").error()
    assert "for a model's config" in kirigemm("forecast", path, "--tokens", 4).error()
    assert "No such file" in kirigemm("forecast", tmp_path / "absent").error()
    assert path.read_text() == MIXED


def test_the_manuals_example_runs_without_torch_or_native_code(tmp_path):
    saved(tmp_path, LLAMA_8B, "config.json")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/forecast.md").read_text(), re.DOTALL)[1]
    check = "import sys; assert not {'torch', 'kirigemm._native'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", example + check], cwd=tmp_path, check=True, capture_output=True)
    assert "Roofline" in (tmp_path / "report.html").read_text()


def test_precompile_leaves_nothing_for_the_first_call_to_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("KIRIGEMM_CACHE_DIR", str(tmp_path / "cache"))
    arguments = ("precompile", saved(tmp_path, MIXED), "--gpu", "h200", "--sparse", "--json")
    first = kirigemm(*arguments).json()
    assert (first["kernels"], first["compiled"], len(first["skipped"])) == (2, 2, 2)
    assert kirigemm(*arguments).json()["compiled"] == 0
    problem = kg.Problem(16, 4096, 4096, sparse=True)
    layout = {"x_stride": 4096, "w_stride": 4096, "out_strides": (4096, 1), "out_aligned": True}
    launch = hopper.launch(problem, kg.select(problem, "h200").config, hardware.profile("h200"), **layout)
    assert jit.is_cached(launch.source, "sm_90")


def test_precompile_fails_when_it_can_keep_nothing(tmp_path, monkeypatch):
    path = saved(tmp_path, MIXED)
    monkeypatch.setenv("KIRIGEMM_CACHE_DIR", str(path / "cache"))
    assert "Cannot write" in kirigemm("precompile", path, "--gpu", "h200").error(status=1)
    assert (
        "no kernel for fp32"
        in kirigemm("precompile", saved(tmp_path, "m,n,k,dtype\n1,1,1,f32"), "--gpu", "h200").error()
    )
