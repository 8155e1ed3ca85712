"""A hand-written client of libmgpu, and the scenarios that run over fake and real drivers alike."""

import ctypes
import re
import struct
import threading
from collections.abc import Callable
from typing import Any

from support.native_build import ROOT, build

from kirigemm import runtime

HEADER = ROOT / "native" / "mgpu" / "mgpu.h"
KERNEL = b"scale_and_shift"
PTX = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry scale_and_shift(.param .u64 x, .param .f32 scale, .param .f32 shift, .param .u32 count) {
  .reg .pred %past_end;
  .reg .u32 %block, %width, %i, %count;
  .reg .u64 %address;
  .reg .f32 %value, %scale, %shift;
  mov.u32 %block, %ctaid.x;
  mov.u32 %width, %ntid.x;
  mov.u32 %i, %tid.x;
  mad.lo.u32 %i, %block, %width, %i;
  ld.param.u32 %count, [count];
  setp.ge.u32 %past_end, %i, %count;
  @%past_end ret;
  ld.param.u64 %address, [x];
  ld.param.f32 %scale, [scale];
  ld.param.f32 %shift, [shift];
  mad.wide.u32 %address, %i, 4, %address;
  ld.global.f32 %value, [%address];
  fma.rn.f32 %value, %value, %scale, %shift;
  st.global.f32 [%address], %value;
  ret;
}
"""
COUNT = 512
_ONE = struct.unpack("I", struct.pack("f", 1))[0]
_EM_AMDGPU = 224


def image(vendor: str) -> bytes:
    """Code with the one kernel. The fake HIP reads only the symbols, so a host library relabelled as AMD's serves."""
    if vendor == "cuda":
        return PTX
    elf = build("symbols.so", [ROOT / "tests" / "native" / "kernel_symbol.cpp"], "-shared", "-nostdlib").read_bytes()
    return elf[:18] + struct.pack("H", _EM_AMDGPU) + elf[20:]


def prototypes() -> list[tuple[str, str, str]]:
    """The result type, name and parameters of each function in the header."""
    return re.findall(r"^(\w[\w *]*) (\w+)\(([^)]*)\);", HEADER.read_text(), flags=re.MULTILINE)


def _ctype(declaration: str) -> Any:
    if "*" in declaration:
        return ctypes.c_char_p if declaration == "const char*" else ctypes.c_void_p
    name = declaration.split()[0]
    special = {"void": None, "intptr_t": ctypes.c_ssize_t, "size_t": ctypes.c_size_t}
    return special[name] if name in special else getattr(ctypes, f"c_{name.removesuffix('_t')}")


class Client:
    """The library's functions without their `mgpu`, typed from the header. Failures return."""

    def __init__(self, vendor: str = "cuda") -> None:
        library = ctypes.CDLL(str(runtime.mgpu_path()))
        for result, name, parameters in prototypes():
            function = getattr(library, name)
            function.restype = _ctype(result)
            function.argtypes = [_ctype(parameter) for parameter in parameters.split(",") if parameter != "void"]
            setattr(self, name.removeprefix("mgpu"), function)
        self.SetExitOnError(0)
        self.image = image(vendor)

    def load(self, code: bytes | None = None) -> tuple[int, int]:
        """A module and its function."""
        module = self.ModuleLoad(code or self.image, len(code or self.image))
        return module, self.ModuleGetFunction(module, KERNEL)

    def ones(self, stream: int | None) -> int:
        x = self.MemAlloc(4 * COUNT, stream, 0)
        self.Memset32(x, _ONE, COUNT, stream)
        return x

    def launch(self, function, x, stream, grid=(16, 1, 1), block=(32, 1, 1), smem=0, cluster=None, together=False):
        """x = 2 x + 1"""
        values = ctypes.c_void_p(x), ctypes.c_float(2), ctypes.c_float(1), ctypes.c_int32(COUNT)
        rest = *block, smem, stream, (ctypes.c_void_p * 4)(*map(ctypes.addressof, values)), None
        if together:
            self.LaunchKernelCooperative(function, *grid, *(cluster or (0, 0, 0)), *rest)
        elif cluster:
            self.LaunchClusterKernel(function, *cluster, *grid, *rest)
        else:
            self.LaunchKernel(function, *grid, *rest, len(values))

    def values(self, x: int, stream: int | None) -> set[float]:
        host = (ctypes.c_float * COUNT)()
        self.Memcpy(host, x, 4 * COUNT, stream)
        self.StreamSynchronize(stream)
        return set(host)

    def refuses(self, *cases: tuple[Callable[[], object], str]) -> None:
        """Each call must fail, with an error that matches its pattern."""
        assert self.TakeError() is None
        outcomes = [(reason, call(), (self.TakeError() or b"").decode()) for call, reason in cases]
        wrong = [case for case in outcomes if case[1] not in (None, -1) or not re.search(case[0], case[2])]
        assert not wrong, wrong


def memref(address: int, offset: int, sizes: list[int], strides: list[int]) -> Any:
    fields = [address, address, offset, *sizes, *strides]
    return (ctypes.c_int64 * len(fields))(*fields)


def integers(*values: int) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def on_a_new_thread(work: Callable[[], Any]) -> Any:
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


def bad_calls_are_refused(vendor: str = "cuda") -> None:
    mgpu = Client(vendor)
    module, function = mgpu.load()
    old_module, old_function = mgpu.load()
    stream, old_stream, event, old_event = (
        mgpu.StreamCreate(),
        mgpu.StreamCreate(),
        mgpu.EventCreate(),
        mgpu.EventCreate(),
    )
    x = mgpu.ones(stream)
    mgpu.StreamSynchronize(stream)
    mgpu.launch(old_function, x, old_stream)
    mgpu.StreamSynchronize(old_stream)
    mgpu.StreamDestroy(old_stream)
    mgpu.refuses((lambda: mgpu.launch(old_function, x, old_stream), "the stream is no longer valid"))
    mgpu.ModuleUnload(old_module)
    mgpu.refuses((lambda: mgpu.launch(old_function, x, stream), "the function is no longer valid"))
    mgpu.EventDestroy(old_event)
    errors_before = mgpu.ErrorCount()
    cut = image("hip")[:-8]
    cases = [
        (lambda: mgpu.ModuleLoad(None, 8), "^mgpuModuleLoad: the image is null"),
        (lambda: mgpu.ModuleLoad(mgpu.image, 0), "the image is empty"),
        (lambda: mgpu.ModuleLoad(b"\1" * 64, 64), "the image is corrupt"),
        (lambda: mgpu.ModuleLoad(cut, len(cut)), "truncated"),
        (lambda: mgpu.ModuleLoadJIT(None, 2), "^mgpuModuleLoadJIT: the image is null"),
        (lambda: mgpu.ModuleUnload(None), "^mgpuModuleUnload: the module is null"),
        (lambda: mgpu.ModuleUnload(old_module), "the module is no longer valid"),
        (lambda: mgpu.ModuleGetFunction(None, KERNEL), "the module is null"),
        (lambda: mgpu.ModuleGetFunction(module, None), "the name is null"),
        (lambda: mgpu.ModuleGetFunction(module, b"absent"), "no kernel named 'absent'.*(NOT_FOUND|NotFound)"),
        (lambda: mgpu.launch(None, x, stream), "^mgpuLaunchKernel: the function is null"),
        (lambda: mgpu.launch(module, x, stream), "the function is no longer valid"),
        (lambda: mgpu.launch(function, x, event), "the stream is no longer valid"),
        (lambda: mgpu.launch(function, x, stream, grid=(2**32 + 1, 1, 1)), "grid 4294967297 x 1 x 1 is beyond"),
        (lambda: mgpu.launch(function, x, stream, grid=(1, 2**30, 1), block=(1, 32, 1)), "grid 1 x 1073741824 x 1"),
        (lambda: mgpu.launch(function, x, stream, grid=(1, 0, 1)), "below 1"),
        (lambda: mgpu.launch(function, x, stream, block=(64, 32, 1)), "more than the 1024 threads"),
        (lambda: mgpu.launch(function, x, stream, smem=-1), "negative"),
        (lambda: mgpu.launch(function, x, stream, smem=300_000), "300000 bytes .* beyond the device's limit"),
        (lambda: mgpu.launch(function, x, stream, cluster=(3, 1, 1)), "no multiple of the cluster|has no clusters"),
        (lambda: mgpu.launch(function, x, stream, cluster=(8, 4, 1)), "limit of 16 blocks|has no clusters"),
        (lambda: mgpu.StreamDestroy(old_stream), "the stream is no longer valid"),
        (lambda: mgpu.StreamWaitEvent(stream, None), "the event is null"),
        (lambda: mgpu.EventRecord(old_event, stream), "the event is no longer valid"),
        (lambda: mgpu.EventSynchronize(None), "the event is null"),
        (lambda: mgpu.EventDestroy(old_event), "the event is no longer valid"),
        (
            lambda: mgpu.MemAlloc(2**44, stream, 0),
            "^mgpuMemAlloc: .*(OUT_OF_MEMORY|OutOfMemory).* 17592186044416 bytes",
        ),
        (lambda: mgpu.MemFree(x + 16, stream), "^mgpuMemFree: (cuMemFree_v2|hipFree) failed"),
        (lambda: mgpu.Memcpy(x, None, 4, stream), "the source is null"),
        (lambda: mgpu.Memset16(None, 0, 4, stream), "the destination is null"),
        (lambda: mgpu.MemHostRegisterMemRef(1, None, 4), "the memref descriptor is null"),
        (lambda: mgpu.MemHostRegisterMemRef(1, memref(x, 0, [2**62], [4]), 4), "cannot have a size"),
        (lambda: mgpu.MemHostUnregister(x), "not registered"),
        (lambda: mgpu.SetDefaultDevice(99), "there is no device 99"),
        (lambda: mgpu.releaseMLIRContextGPU(-1), "there is no device -1"),
    ]

    def encode(sizes, strides, box, offset=0, swizzle=0):
        descriptor = memref(x, offset, sizes, strides)
        return lambda: mgpu.TensorMapEncodeTiledMemref(len(sizes), descriptor, 7, 0, swizzle, 0, 0, integers(*box))

    cases += [
        (encode([1] * 6, [1] * 6, [1] * 6), "rank must be 1 to 5"),
        (encode([8, 32], [64, 2], [8, 32]), "innermost stride must be 1"),
        (encode([8, 30], [30, 1], [8, 16]), "multiples of 16 bytes below 2.40, not 120|has no tensor maps"),
        (encode([8, 64], [64, 1], [2**32 + 8, 64]), "box sizes must be 1 to 256|has no tensor maps"),
        (encode([8, 64], [64, 1], [8, 64], swizzle=3), "more than its swizzle of 128|has no tensor maps"),
        (encode([4, 64], [64, 1], [4, 64], offset=1), "address must be a non-zero multiple of 16|has no tensor maps"),
    ]
    if vendor == "cuda":
        cases.append((lambda: mgpu.ModuleLoadJIT(b".version 7.0 nonsense", 2), "cuModuleLoadDataEx failed"))
    mgpu.refuses(*cases)
    assert mgpu.ErrorCount() == errors_before + len(cases)

    mgpu.launch(function, x, stream)
    assert mgpu.values(x, stream) == {7}
    assert (mgpu.MemFree(x, stream), mgpu.TakeError()) == (0, None)


def early_releases_wait(vendor: str = "cuda") -> None:
    mgpu = Client(vendor)
    # A variable keeps the module out of the spares, so that it is really unloaded.
    module, function = mgpu.load(PTX + b".global .u32 state;" if vendor == "cuda" else mgpu.image + b".bss")
    stream = mgpu.StreamCreate()
    host = (ctypes.c_float * COUNT)()
    x = mgpu.ones(stream)
    mgpu.MemHostRegister(host, 4 * COUNT)
    mgpu.MemHostRegister(host, 4 * COUNT)
    mgpu.MemHostUnregister(host)
    mgpu.launch(function, x, stream)
    mgpu.ModuleUnload(module)
    mgpu.Memcpy(host, x, 4 * COUNT, stream)
    assert mgpu.MemFree(x, stream) == 0
    assert set(host) == {3}
    mgpu.Memset32(mgpu.MemAlloc(0, stream, 0), 0, 0, stream)
    y = mgpu.ones(stream)
    mgpu.Memcpy(host, y, 4 * COUNT, stream)
    mgpu.MemHostUnregister(host)
    assert set(host) == {1}
    assert (mgpu.MemFree(y, stream), mgpu.TakeError()) == (0, None)


def every_call_works_on_a_new_thread(vendor: str = "cuda") -> None:
    mgpu = Client(vendor)
    errors_before = mgpu.ErrorCount()
    module, function = on_a_new_thread(mgpu.load)
    first, second, event = map(on_a_new_thread, (mgpu.StreamCreate, mgpu.StreamCreate, mgpu.EventCreate))
    x = on_a_new_thread(lambda: mgpu.ones(first))
    steps = [
        lambda: mgpu.launch(function, x, first),
        lambda: mgpu.EventRecord(event, first),
        lambda: mgpu.StreamWaitEvent(second, event),
        lambda: mgpu.launch(function, x, second, smem=65536),
        lambda: mgpu.StreamWaitEvent(first, second),  # a stream where an event belongs, as async.execute passes it
        lambda: mgpu.launch(function, x, first),
        lambda: mgpu.EventSynchronize(event),
        lambda: mgpu.EventSynchronize(first),
        lambda: mgpu.EventDestroy(first),
    ]
    for step in steps:
        on_a_new_thread(step)
    assert on_a_new_thread(lambda: mgpu.values(x, second)) == {15}
    for step in (lambda: mgpu.MemFree(x, None), lambda: mgpu.EventDestroy(event), lambda: mgpu.ModuleUnload(module)):
        on_a_new_thread(step)
    assert mgpu.ErrorCount() == errors_before


def hopper_features_work() -> None:
    mgpu = Client()
    _, function = mgpu.load()
    stream = mgpu.StreamCreate()
    x = mgpu.ones(stream)
    mgpu.launch(function, x, stream, smem=232448)
    mgpu.launch(function, x, stream, smem=16)
    mgpu.launch(function, x, stream, cluster=(16, 1, 1))
    mgpu.launch(function, x, stream, together=True)
    assert mgpu.values(x, stream) == {31}
    maps = [
        mgpu.TensorMapEncodeTiledMemref(2, memref(x, offset, [4, 32], [64, 1]), 7, 0, 3, 0, 0, integers(2, 32))
        for offset in (8, 16, 8)
    ]
    assert mgpu.TakeError() is None
    assert maps[0] == maps[2] != maps[1]

    direct, copied = (ctypes.c_char * 129)(), (ctypes.c_char * 128)()
    box, steps = (ctypes.c_uint32 * 2)(32, 2), (ctypes.c_uint32 * 2)(1, 1)
    unaligned = ctypes.addressof(direct) + 1
    mgpu.TensorMapEncodeTiled(unaligned, 7, 2, x + 32, integers(32, 4), integers(256), box, steps, 0, 3, 0, 0)
    mgpu.Memcpy(copied, maps[0], 128, stream)
    mgpu.StreamSynchronize(stream)
    assert direct.raw[1:] == copied.raw
    assert (mgpu.MemFree(x, stream), mgpu.TakeError()) == (0, None)
