"""`kirigemm gpus` and `kirigemm info`."""

import platform
from dataclasses import asdict
from typing import Annotated, Any

import typer

from kirigemm import __version__, cards, hardware, jit, runtime
from kirigemm.cli.output import JsonFlag, print_json, print_table
from kirigemm.errors import KirigemmError
from kirigemm.jit import nvrtc


def gpus(as_json: JsonFlag = False) -> None:
    """List the cards that the model knows."""
    profiles = [hardware.profile(name) for name in hardware.profile_names()]
    if as_json:
        # The model's constants change with the model, so they are no part of this format.
        print_json([{key: value for key, value in asdict(gpu).items() if key != "constants"} for gpu in profiles])
        return
    print_table(
        {"name": "", "card": "", "evidence": "", "SMs": "d", "MHz": ",d", "L2 MiB": ".0f", "DRAM GB/s": ",d"},
        (
            (gpu.name, gpu.title, gpu.evidence, gpu.sm_count, gpu.clock_mhz, gpu.l2_bytes / 2**20, gpu.dram_gb_per_s)
            for gpu in profiles
        ),
    )


def info(
    mgpu: Annotated[bool, typer.Option("--mgpu", help="Print the path of libmgpu.so, and nothing else.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what this installation finds: compiler, cache and cards."""
    facts: dict[str, Any] = {"mgpu": str(runtime.mgpu_path())}
    if not mgpu:
        facts = {"kirigemm": __version__, "python": platform.python_version(), "cache": str(jit.cache_dir()), **facts}
        facts |= _installed()
    if as_json:
        print_json(facts)
    elif mgpu:
        print(facts["mgpu"])
    else:
        _print_facts(facts)


def _installed() -> dict[str, Any]:
    """The compiler, the driver and its cards. What is missing is None, with the reason under "missing"."""
    missing = {}

    def found(name: str, ask: Any) -> Any:
        try:
            return ask()
        except KirigemmError as error:
            missing[name] = str(error)
            return None

    def device(ordinal: int) -> dict[str, Any]:
        profile = found(f"device {ordinal}", lambda: cards.present_gpu(ordinal).name)
        return {**asdict(runtime.device_info(ordinal)), "profile": profile}

    compiler, backend = found("nvrtc", nvrtc.version), found("backend", runtime.backend)
    devices = [device(ordinal) for ordinal in range(runtime.device_count() if backend else 0)]
    return {"nvrtc": compiler, "backend": backend, "devices": devices, "missing": missing}


def _print_facts(facts: dict[str, Any]) -> None:
    devices, missing = facts.pop("devices"), facts.pop("missing")
    for ordinal, device in enumerate(devices):
        profile = f"profile {device['profile']}" if device["profile"] else missing[f"device {ordinal}"]
        sizes = f"{device['sm_count']} SMs, {device['memory_bytes'] / 2**30:.0f} GiB"
        facts[f"device {ordinal}"] = f"{device['name']} ({device['arch']}, {sizes}): {profile}"
    for name, value in facts.items():
        print(f"{name:10}{value or f'none: {missing[name]}'}")
