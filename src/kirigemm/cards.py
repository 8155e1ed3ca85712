"""Which card is meant: one that is named, changed for a what-if, or present in this machine."""

import dataclasses
import functools
import os

from kirigemm import hardware
from kirigemm.errors import UnavailableError, UnsupportedError
from kirigemm.hardware import Gpu, profiles

GpuLike = str | os.PathLike[str] | Gpu | None


def gpu(card: GpuLike = None, /, **changes: object) -> Gpu:
    """The profile of a card, given by name or path, or of the current device; with any fields changed."""
    found = resolve(card)
    if not changes:
        return found
    summary = ", ".join(
        f"{name}={value}" if isinstance(value, int | float) else name for name, value in changes.items()
    )
    return hardware.changed(found, {"title": f"{found.title} with {summary}", **changes}, "a what-if")


def resolve(card: GpuLike) -> Gpu:
    """The record for what a caller gave as `gpu`."""
    if card is not None:
        return card if isinstance(card, Gpu) else hardware.profile(card)
    from kirigemm import runtime  # only here, so that selecting for a named GPU loads no native code

    try:
        return present_gpu(runtime.current_device())
    except UnavailableError as error:
        names = ", ".join(hardware.profile_names())
        raise UnavailableError(f"{error} To select without a GPU, name one: {names}.") from None


@functools.cache
def present_gpu(ordinal: int) -> Gpu:
    """The profile of a card in this machine."""
    from kirigemm import runtime

    info = runtime.device_info(ordinal)
    if info.arch not in profiles.architecture_names():
        raise UnsupportedError(f"GPU {ordinal} is a {info.name} ({info.arch}), which the model does not know.")
    known = profiles.built_in_name(info.name)
    nearest = hardware.profile(known or profiles.typical_card(info.arch))
    sizes = range(1, 17)
    return dataclasses.replace(
        nearest,
        title=info.name,
        evidence=nearest.evidence if known and info.sm_count == nearest.sm_count else "datasheet",
        sm_count=info.sm_count,
        l2_bytes=info.l2_bytes,
        cluster_capacity=tuple(runtime.cluster_capacity(ordinal, size) for size in sizes)
        if info.arch == "sm_90"
        else (info.sm_count,),
    )
