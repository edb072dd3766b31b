"""How kernels are compiled and cached."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

Function = TypeVar("Function", bound=Callable[..., Any])

# Enough freedom to vectorise sums. Full fastmath would also assume that nothing is NaN or inf.
_FASTMATH = {"reassoc", "contract", "nsz", "arcp"}
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": _FASTMATH,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,  # only a kernel that is an argument of another needs one
}


@cache
def _source_hash() -> str:
    """A hash of all of `_core`, and so of every constant and function that a kernel can use."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _CacheFiles:
    """A kernel's compiled forms, each in files of its own that are named by all it depends on.

    numba's own files notice changes only in the kernel's module. They also number a kernel's forms
    in one index without a lock, so two processes can file one form under the name of another.
    """

    def __init__(self, folder: str, kernel_name: str) -> None:
        self._folder = folder
        self._kernel_name = kernel_name

    def load(self, key: Any) -> Any:
        with contextlib.suppress(OSError):
            return self._files(key).load(key)

    def save(self, key: Any, data: Any) -> None:
        self._files(key).save(key, data)

    def _files(self, key: Any) -> IndexDataCacheFile:
        signature, target, _ = key
        identity = f"{_source_hash()} {numba.__version__} {signature} {target}"
        name = f"{self._kernel_name}-{sha256(identity.encode()).hexdigest()[:16]}"
        return IndexDataCacheFile(self._folder, name, _source_hash())


class _KernelCache(FunctionCache):
    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        self._cache_file = _CacheFiles(self.cache_path, self._impl.filename_base)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs only the next process's time
            super().save_overload(signature, compiled)


@contextlib.contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """The compiler makes so many objects that collections would take a sixth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def kernel(function: Function) -> Function:
    """Compile a serial function that releases the GIL, for `Workers` to run in threads.

    numba's own `parallel=True` is not safe under a caller's threads, or across a fork.
    """
    compiled: Any = numba.njit(**_OPTIONS)(function)
    if compiled is not function:  # it is under NUMBA_DISABLE_JIT
        compiled.compile = _garbage_collector_paused()(compiled.compile)
        with contextlib.suppress(RuntimeError):  # no folder is writable: compile in each process
            compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    """A part of a kernel that is compiled anew wherever it is called, for the constants there."""
    return cast(Function, numba.njit(inline="always")(function))


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C through, which numba wraps in errors if it comes while a kernel returns arrays."""
    try:
        yield
    except SystemError as error:
        first: BaseException = error
        while first.__cause__:
            first = first.__cause__
        if isinstance(first, KeyboardInterrupt):
            raise first from None
        raise
