from typing import Any

# native/python/devices.cpp

class DeviceInfo:
    name: str
    arch: str
    major: int
    minor: int
    sm_count: int
    l2_bytes: int
    memory_bytes: int
    smem_per_block_bytes: int

def backend() -> str: ...
def device_count() -> int: ...
def current_device() -> int: ...
def device_info(ordinal: int, /) -> DeviceInfo: ...
def cluster_capacity(ordinal: int, size: int, /) -> int: ...

# native/python/launcher.cpp

class LoadedKernel: ...

class Launcher:
    def __init__(self, kernel: LoadedKernel, launch: object, pointer_type: type, tensor_map_type: type, /) -> None: ...
    def __call__(self, stream: int, /, *addresses: int) -> None: ...

def load_kernel(ordinal: int, cubin: bytes, entry: str, /) -> LoadedKernel: ...
def finish_default_stream(ordinal: int, /) -> None: ...

# native/python/dlpack.cpp

def read_dlpack(
    capsule: object, /
) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, tuple[int, int, int], bool]: ...

# native/python/warm.cpp

class WarmPlan:
    def __init__(self, allocators: list[Any], steps: list[Any], /) -> None: ...

class WarmCalls:
    knows_torch: bool
    def __init__(self, plans: dict[object, WarmPlan], sparse_type: type, /) -> None: ...
    def meet_torch(
        self,
        tensor_type: type,
        parameter_type: type,
        is_grad_enabled: object,
        tracing_state: object,
        forward_ad: dict[str, Any],
        bump_version: object,
    ) -> None: ...
    def key(self, a: object, b: object, out: object, config: object, linear: bool, /) -> object: ...
    def run(self, a: object, b: object, out: object, config: object, linear: bool, /) -> Any: ...
