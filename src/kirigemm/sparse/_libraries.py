"""The array libraries that hold matrices (NumPy, torch and CuPy), and copies between them and between devices."""

import importlib
import importlib.util
import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kirigemm.errors import InputError, InputTypeError, UnavailableError, UnsupportedError, unknown_name

_ARRAY_CLASSES = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray"}


def library_of(array: Any, name: str = "The array") -> str:
    """Whose array this is. Imports nothing: a library that made an array is loaded already."""
    for library, array_class in _ARRAY_CLASSES.items():
        if isinstance(array, getattr(sys.modules.get(library), array_class, ())):
            return library
    raise InputTypeError(f"{name} must be a NumPy, torch or CuPy array, not {type(array).__name__}.")


def device_of(array: Any) -> str:
    """Where an array lives, such as "cpu" or "cuda:0"."""
    library = library_of(array)
    if library == "cupy":
        return f"cuda:{array.device.id}"
    return str(array.device) if library == "torch" else "cpu"


def type_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def as_numpy(array: Any) -> NDArray[Any]:
    """A host array's memory, seen through NumPy."""
    if library_of(array) == "numpy":
        return np.asarray(array)
    tensor = array.detach()
    if type_name(tensor) == "bfloat16":  # which torch does not hand to NumPy
        import ml_dtypes

        return np.asarray(tensor.view(sys.modules["torch"].int16).numpy().view(ml_dtypes.bfloat16))
    return np.asarray(tensor.numpy())


def empty(shape: tuple[int, ...], element: str, like: Any) -> Any:
    """A contiguous array of the named element type, in the library and on the device of `like`."""
    library = library_of(like)
    module = sys.modules[library]
    if library == "torch":
        return module.empty(shape, dtype=getattr(module, element), device=like.device)
    import ml_dtypes  # noqa: F401  (teaches NumPy and CuPy the name "bfloat16")

    if library == "numpy":
        return np.empty(shape, element)
    with like.device:
        return module.empty(shape, np.dtype(element))


def moved(data: Any, device: object, library: str | None = None) -> Any:
    """An array of bytes on `device`, held by `library`. It is `data` itself if that is there already."""
    place = re.fullmatch(r"cpu|(cuda)(?::(\d+))?", str(device))
    if place is None:
        raise InputError(f"The device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    on_gpu, source = place[1] is not None, library_of(data)
    library = _default_library(source, on_gpu) if library is None else library
    if not isinstance(library, str) or library not in _ARRAY_CLASSES:
        raise unknown_name("array library", library, _ARRAY_CLASSES)
    if library == ("numpy" if on_gpu else "cupy"):
        raise UnsupportedError(f"A {library} array cannot live on {str(device)!r}.")

    if source != library:
        data = data.get() if source == "cupy" else as_numpy(data.cpu() if source == "torch" else data)
    if library == "numpy":
        return data
    try:
        module = importlib.import_module(library)
    except ImportError as error:
        raise UnavailableError(f"The package {library} is not installed.") from error
    if on_gpu and not module.cuda.is_available():
        raise UnavailableError(f"{library} finds no CUDA device.")
    if library == "torch":
        return (data if source == "torch" else module.from_numpy(data)).to(str(device))
    with module.cuda.Device(None if place[2] is None else int(place[2])) as target:
        return data if source == "cupy" and data.device == target else module.array(data)


def _default_library(source: str, on_gpu: bool) -> str:
    if source == "torch":
        return source
    if not on_gpu:
        return "numpy"
    for library in ("cupy",) if source == "cupy" else ("torch", "cupy"):
        if library in sys.modules or importlib.util.find_spec(library):
            return library
    raise UnavailableError("Holding a matrix on a GPU takes torch or CuPy, and neither is installed.")
