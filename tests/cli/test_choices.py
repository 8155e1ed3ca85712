import json
import sys

import pytest
from support.command import kirigemm
from support.fake_gpu import FakeGpu

import kirigemm as kg
from kirigemm.cli.output import print_table

SHAPE = (16, 4096, 4096)


def as_json(value):
    return json.loads(json.dumps(value.to_dict()))


def test_select_prints_the_librarys_choice():
    choice = kg.select(kg.Problem(*SHAPE, "fp16"), "h100-sxm")
    printed = kirigemm("select", *SHAPE, "--gpu", "H100-SXM", "--dtype", "float16").stdout
    for fact in ("16 x 4096 x 4096 fp16 on h100-sxm", choice.evidence, f"{choice.latency_us:.1f}", str(choice.config)):
        assert fact in printed
    assert "2:4" not in printed


def test_select_as_json_lists_the_runners_up():
    best, *others = kg.rank(kg.Problem(*SHAPE), "h200", top=3)
    printed = kirigemm("select", *SHAPE, "--gpu", "h200", "--top", 3, "--json").json()
    assert printed == {
        "gpu": "h200",
        "family": "hopper",
        **as_json(best),
        "runners_up": [as_json(choice) for choice in others],
    }


@pytest.mark.parametrize(
    ("arguments", "fields", "options"),
    [
        ("--dtype e4m3 --w-dtype e5m2 --out-dtype fp32", {"dtype": "e4m3", "w_dtype": "e5m2", "out_dtype": "fp32"}, {}),
        ("--dtype e4m3 --fast-accumulate", {"dtype": "e4m3", "fast_accumulate": True}, {}),
        ("--dtype e4m3 --scale-block 128", {"dtype": "e4m3", "scale_block": 128}, {}),
        ("--batch 7 --layout tn --family triton", {"batch": 7, "layout": "tn"}, {"family": "triton"}),
        ("--sm-budget 30 --batch-invariant", {}, {"sm_budget": 30, "batch_invariant": True}),
    ],
)
def test_both_take_every_field_and_option(arguments, fields, options):
    explanation = kg.explain(kg.Problem(*SHAPE, **fields), kg.gpu("h200", dram_gb_per_s=900), **options)
    given = (*SHAPE, "--gpu", "h200", "--set", "dram_gb_per_s=900", *arguments.split())
    assert kirigemm("explain", *given, "--json").json() == as_json(explanation)
    printed = kirigemm("select", *given).stdout
    assert all(str(fact) in printed for fact in (explanation.problem, explanation.choice.config))
    assert ("No kernel of kirigemm's runs this" in printed) == (explanation.family is None)


def test_select_says_what_sparsity_gains():
    dense, sparse = (kg.select(kg.Problem(*SHAPE, sparse=flag), "h200").latency_us for flag in (False, True))
    command = ("select", *SHAPE, "--gpu", "h200", "--sparse")
    assert f"{dense / sparse:.2f} times as fast as dense" in kirigemm(*command).stdout
    printed = kirigemm(*command, "--json").json()
    assert [printed[key] for key in ("latency_us", "dense_latency_us")] == [sparse, dense]
    assert printed["gain_over_dense"] == dense / sparse > 1


def test_explain_prints_the_librarys_explanation():
    explanation = kg.explain(kg.Problem(*SHAPE, sparse=True), "h200")
    command = ("explain", *SHAPE, "--gpu", "h200", "--sparse")
    assert kirigemm(*command).stdout == f"{explanation}\n"
    assert kirigemm(*command, "--json").json() == as_json(explanation)


@pytest.mark.parametrize("command", ["select", "explain"])
@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1), (2**31 - 1024, 4096, 2**31 - 1024)])
def test_extreme_shapes_give_strict_json(command, shape):
    outcome = kirigemm(command, *shape, "--gpu", "h200", "--sparse", "--json")
    assert json.loads(outcome.stdout, parse_constant=pytest.fail)


@pytest.mark.parametrize("command", ["select", "explain"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--dtpye fp8 8 8 8 --gpu h200", "--dtpye"),
        ("-1 8 8 --gpu h200", "m must not be negative"),
        (f"8 {2**40} 8 --gpu h200", "past the limit"),
        ("8 8 4k --gpu h200", "Invalid value for 'K'"),
        ("8 8 --gpu h200", "Missing argument 'K'"),
        ("8 8 8 --gpu h20", "Did you mean 'h200'"),
        ("8 8 8 --gpu [/bold]:smile:", "[/bold]:smile:"),
        ("8 8 8 --gpu h200 --dtype fp12", "These are: bf16"),
        ("8 8 8 --gpu h200 --dtype fp4", "does not multiply e2m1"),
        ("8 8 8 --gpu h200 --layout xy", "Unknown layout"),
        ("8 8 8 --gpu h200 --sm-budget 0", "sm_budget must be at least 1"),
        ("8 8 8 --gpu a100 --family hopper", "sm_90"),
        ("8 8 8 --gpu h200 --spares", "--spares"),
        ("8 8 8 --gpu h200 --top 0", "--top"),
    ],
)
def test_a_wrong_argument_gives_one_line(command, arguments, cause):
    assert cause in kirigemm(command, *arguments.split()).error()


def test_with_no_card_named_it_takes_the_one_present(fake_gpu):
    run = fake_gpu.run(sys.executable, "-m", "kirigemm", "select", *map(str, SHAPE), "--json")
    assert json.loads(run.stdout)["gpu"] == "h200"


def test_without_a_card_it_asks_for_a_name():
    run = FakeGpu(vendor=None).run(sys.executable, "-m", "kirigemm", "select", *map(str, SHAPE), check=False)
    assert (run.returncode, len(run.stderr.splitlines())) == (1, 1)
    assert "Name a card with --gpu" in run.stderr


def test_selecting_for_a_named_card_touches_no_driver_and_imports_no_torch(fake_gpu):
    code = "import sys; from kirigemm.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert fake_gpu.python(code, "select", *SHAPE, "--gpu", "h200").calls() == []


def test_tables_print_markup_as_text(capsys):
    print_table({"[red]heading": "", "number": ".1f"}, [("[/bold] :smile:", 1.25), ("x" * 200, None)])
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("[red]heading", "[/bold] :smile:", "1.2", "x" * 200))
