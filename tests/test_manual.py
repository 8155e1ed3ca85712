"""The manual's examples run, and its links lead somewhere."""

import re
import shlex

import pytest
import typer
from support.command import kirigemm
from support.manual import PAGES, WITH_PYTHON, blocks, run_python
from support.workload_files import LLAMA_8B, saved

from kirigemm import cli

NEED_A_GPU = {"api.md", "runtime.md"}
QUICK_COMMANDS = {"select", "explain", "gpus", "forecast"}  # the others are only parsed


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in WITH_PYTHON if page not in NEED_A_GPU])
def test_a_pages_python_runs_on_host_arrays(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python(page, "cpu")


def test_the_readmes_model_generates_text(tmp_path, capsys):
    import tokenizers
    import torch
    from support.models import VOCABULARY
    from support.moe_models import quantized, small
    from transformers import PreTrainedTokenizerFast

    quantized(small("qwen3_moe", torch.bfloat16), "fp8_block").save_pretrained(tmp_path)
    words = ["A", "matrix", "product", "is", *map(str, range(VOCABULARY - 4))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: place for place, word in enumerate(words)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    example = re.sub('"Qwen/.*?"', f'"{tmp_path}"', blocks("README.md", "python")[0])
    exec(example.replace('"cuda"', '"cpu"'), {})
    assert re.match(r"A matrix product is \w", capsys.readouterr().out.splitlines()[-1])


@pytest.mark.parametrize("page", [page for page in PAGES if any("kirigemm " in each for each in blocks(page, "sh"))])
def test_a_pages_commands_are_taken(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, LLAMA_8B, "config.json")
    saved(tmp_path, "m,n,k\n16,4096,4096\n", "shapes.csv")
    commands = typer.main.get_command(cli._app).commands
    for line in re.findall(r"^kirigemm (.*)", "".join(blocks(page, "sh")).replace("\\\n", ""), re.MULTILINE):
        name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
        if name in QUICK_COMMANDS and "present" not in arguments:
            outcome = kirigemm(name, *arguments)
            assert outcome.status == 0, outcome.stderr
        else:
            commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(PAGES[page])):
        target = PAGES[page].parent / file if file else PAGES[page]
        headings = re.findall("^#+ (.*)", prose(target), re.MULTILINE) if anchor and target.is_file() else []
        anchors = {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
        if not target.exists() or anchor not in {"", *anchors}:
            broken.append(f"{file}#{anchor}")
    assert broken == []
