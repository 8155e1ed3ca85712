"""Reads the default values of the model's constants from constants.toml, which explains each."""

import re
import tomllib
from pathlib import Path

PATH = Path(__file__).with_suffix(".toml")
DEFAULTS: dict[str, float] = tomllib.loads(PATH.read_text(encoding="utf-8"))["constants"]
DIVISORS = [
    name
    for name in DEFAULTS
    if re.search(r"(_per_cycle|gpcs|onset_us|(clock|dram|l2|l2_bank|cache|kept)_share)$", name)
]
