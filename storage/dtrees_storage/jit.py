"""Numba decorators, with a compilation cache that is safe across processes and source edits.

The cache replaces Numba's, which does not detect edits to a callee in another file, can return
stale code after concurrent or interrupted saves, and cannot use a read-only directory. This is the
only module that uses Numba's private API.
"""

import contextlib
import functools
import gc
import hashlib
import logging
import pickle
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite import binding, ir
from numba._dispatcher import compute_fingerprint
from numba.core.caching import NullCache
from numba.core.cgutils import do_boundscheck
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps
from numba.extending import register_jitable

from dtrees_storage.kernel_cache import (
    PORTABLE_CPU_FEATURES,
    CacheDirectory,
    list_cache_directories,
    list_portable_cpus,
    log_compilation_once,
)

_PROJECT_IMPORT = re.compile(r"^(?:from|import) (dtrees\w*)([\w.]*)", re.MULTILINE)
_RESPONSE_PREFIX = b"compiled "
_COMPILE_SCRIPT = """
import importlib, logging, pickle, sys
logging.disable()
while sys.stdin.buffer.peek(1):
    sys.path[:], module, name, request = pickle.load(sys.stdin.buffer)
    kernel = getattr(importlib.import_module(module), name)
    kernel._cache.directories, signature = pickle.loads(request)
    kernel.compile(signature)
    print("\\ncompiled", kernel._cache.source_digest, flush=True)
"""
_NUMBA_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_active_subprocess_contexts: list[None] = []  # One item per `compile_in_subprocess` context.
_compiler_processes: list[subprocess.Popen[bytes]] = []  # At most one, shared by those contexts.
_numba: Any = numba  # Numba's type stubs omit the settings and options used here.


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a module-level function on first use, for each set of argument types.

    The Numba runtime is disabled, because reference counting can take longer than processing a
    few rows. A kernel can therefore neither allocate an array nor return a view.
    """
    dispatcher = _numba.njit(nogil=True, pipeline_class=_KernelCompiler, **_NUMBA_OPTIONS)(function)
    if not _numba.config.DISABLE_JIT:
        dispatcher._cache = _KernelCache(function, dispatcher.targetctx)
        dispatcher.compile = functools.partial(_load_or_compile, dispatcher, dispatcher.compile)
    return dispatcher


def frequent_kernel(*varying_parameters: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `kernel`, but skip Numba's type dispatch, which can cost more than a short kernel.

    Between calls, only the parameters named in `varying_parameters` may change type: an array
    may change its dtype, and a tuple may change its length and the dtypes of its arrays. With
    NUMBA_BOUNDSCHECK=1, any other change of type raises TypeError.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        dispatcher: Any = kernel(function)
        if _numba.config.DISABLE_JIT:
            return dispatcher
        varying_indices = [function.__code__.co_varnames.index(name) for name in varying_parameters]
        overloads: dict[Any, tuple[Callable[..., Any], Any]] = {}

        @functools.wraps(function)
        def call_kernel(*arguments: Any) -> Any:
            key = (
                tuple([_get_dtype_key(arguments[index]) for index in varying_indices])
                if varying_indices
                else ()
            )
            if key not in overloads:
                types = get_numba_types(arguments)
                overloads[key] = dispatcher.compile(types), types
            overload, types = overloads[key]
            if _numba.config.BOUNDSCHECK and types != get_numba_types(arguments):
                raise TypeError(
                    f"{function.__name__} was compiled for {types}, "
                    f"but called with {get_numba_types(arguments)}."
                )
            return overload(*arguments)

        vars(call_kernel).update(
            compile=dispatcher.compile, overloads=dispatcher.overloads, _cache=dispatcher._cache
        )
        return call_kernel

    return decorate


def _get_dtype_key(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple([getattr(item, "dtype", None) for item in argument])
    return argument.dtype


def get_numba_types(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(_numba.typeof, arguments))


def compute_type_key(arguments: tuple[Any, ...]) -> bytes:
    """Return a key that determines the Numba types of `arguments`, and is faster to compute."""
    return compute_fingerprint(arguments)


def compile_for_native_calls(function: Any, types: tuple[Any, ...]) -> int:
    """Return the address of a kernel's overload for `types`, in Numba's calling convention."""
    function.compile(types)
    overload = function.overloads[types]
    assert overload.signature.return_type in (_numba.none, _numba.boolean)
    return overload.library.get_pointer_to_function(overload.fndesc.llvm_func_name)


def inline_or_interpret[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function that is inlined in kernels, and that Python code can also call."""
    return register_jitable(forceinline=True, **_NUMBA_OPTIONS)(function)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that only kernels call. It is inlined, and never compiled standalone."""
    options = _NUMBA_OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return _numba.njit(pipeline_class=_InlineOnlyCompiler, **options)(function)


class _KernelLibrary(JITCodeLibrary):
    """Runs function passes only on kernel code, because each run creates a pass manager."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        # The module passes suffice for the wrapper that unboxes the Python arguments.
        for function in module.functions if module.name != "wrapper" else ():
            if not function.is_declaration:
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)


class _KernelCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = self._create_library(self.state.targetctx.codegen(), function)
        was_collecting = gc.isenabled()
        gc.disable()  # Collections would take 6% of the compile time.
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()

    def _create_library(self, codegen: Any, function: Any) -> _KernelLibrary:
        library = _KernelLibrary(codegen, function.__qualname__)
        library.enable_object_caching()
        return library


class _InlineOnlyCompiler(_KernelCompiler):
    """Skips the standalone optimization and code generation of an inlined helper."""

    def _create_library(self, codegen: Any, function: Any) -> _KernelLibrary:
        return _InlineOnlyLibrary(codegen, function.__qualname__)


class _InlineOnlyLibrary(_KernelLibrary):
    """A library that is only linked into kernels, and has no machine code or Numba environment."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@contextlib.contextmanager
def compile_in_subprocess() -> Iterator[None]:
    """Within this context, compile kernels in a subprocess.

    This keeps the calling process, such as the Dask scheduler, responsive during compilation.
    """
    _active_subprocess_contexts.append(None)
    try:
        yield
    finally:
        _active_subprocess_contexts.pop()
        with global_compiler_lock:
            if not _active_subprocess_contexts:
                _stop_compiler_process()


def get_cpu_features() -> str:
    """Return the LLVM features of this machine's CPU."""
    return binding.get_host_cpu_features().flatten()


def get_cache_directories(source_directory: Path) -> list[CacheDirectory]:
    """Return the cache directories for `source_directory`. Only the last can be writable."""
    return list_cache_directories(source_directory, _numba.config.CACHE_DIR)


class _KernelCache(NullCache):
    """The cached overloads of one kernel. Implements the interface of Numba's caches."""

    def __init__(self, function: Callable[..., Any], context: Any) -> None:
        self._context = context
        self._source_path = Path(function.__code__.co_filename)
        module_name, python_tag = self._source_path.stem, sys.implementation.cache_tag
        self._name = f"{module_name}.{function.__name__}.{python_tag}"
        closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
        self._variant = function.__code__.co_firstlineno, closure_values and dumps(closure_values)
        self.source_digest = _compute_source_fingerprint(self._source_path)[:16]

    @functools.cached_property
    def directories(self) -> list[CacheDirectory]:
        return get_cache_directories(self._source_path.parent)

    def read_overload(self, types: Any) -> Any:
        """Return the serialized overload for this CPU, else for a compatible one, else None."""
        triple, _, features = target = self._context.codegen().magic_tuple()
        portable_targets = [
            (triple, name, PORTABLE_CPU_FEATURES[name]) for name in list_portable_cpus(features)
        ]
        for candidate in (target, *portable_targets):
            file_name = self._get_file_name(types, candidate)
            for directory in self.directories:
                # A power failure can leave a truncated file.
                with contextlib.suppress(EOFError, pickle.UnpicklingError):
                    cached_types, overload = pickle.loads(directory.read(file_name) or b"")
                    if cached_types == types:  # Different types can have the same name.
                        return overload
        return None

    def load_overload(self, types: Any, context: Any) -> Any:
        overload = self.read_overload(types)
        return overload and CompileResult._rebuild(context, *overload)

    def save_overload(self, types: Any, result: Any) -> None:
        logging.getLogger("dtrees").debug("Compiled the kernel %s for %s", self._name, types)
        directory = self.directories[-1]
        if directory.is_writable and not result.library.has_dynamic_globals:
            directory.remove_files(
                f"{self._name}.*.nbc", lambda path: self.source_digest not in path.name
            )
            file_name = self._get_file_name(types, result.codegen.magic_tuple())
            directory.write(file_name, dumps((types, result._reduce())))

    def _get_file_name(self, types: Any, target: tuple[str, str, str]) -> str:
        key = repr(([*map(str, types)], target, self._variant))
        return f"{self._name}.{self.source_digest}.{_compute_digest(key)[:32]}.nbc"


def _load_or_compile(dispatcher: Any, compile_or_load: Callable[..., Any], types: Any) -> Any:
    """Load the overload for `types` from the cache, or compile it on a cache miss.

    `compile_or_load` is Numba's original `dispatcher.compile`.
    """
    cache = dispatcher._cache

    def is_cached() -> bool:
        return cache.read_overload(types) is not None

    with global_compiler_lock:
        if types in dispatcher.overloads or is_cached():
            return compile_or_load(types)
        log_compilation_once(_numba.config.CACHE_DIR)
        directory = cache.directories[-1]
        if not directory.is_writable:
            return compile_or_load(types)
        if _active_subprocess_contexts:
            _request_compilation(dispatcher.py_func, cache, types)
            return compile_or_load(types)
        with directory.lock(is_cached):
            return compile_or_load(types)


def _request_compilation(function: Callable[..., Any], cache: _KernelCache, types: Any) -> None:
    """Compile `function` for `types` into `cache`, in a subprocess that later calls reuse."""
    if not _compiler_processes:
        command, pipe = [sys.executable, "-c", _COMPILE_SCRIPT], subprocess.PIPE
        _compiler_processes.append(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
        )
    process: Any = _compiler_processes[0]
    request = pickle.dumps((cache.directories, types))
    with contextlib.suppress(BrokenPipeError):  # The process has exited, which is reported below.
        pickle.dump((sys.path, function.__module__, function.__name__, request), process.stdin)
        process.stdin.flush()
    output = b""
    while (line := process.stdout.readline()) and not line.startswith(_RESPONSE_PREFIX):
        output += line
    if not line:
        _stop_compiler_process()
        raise RuntimeError(
            f"The compiler process for {function.__name__} exited with code {process.returncode}."
            f"\n{output.decode(errors='replace')}"
        )
    if cache.source_digest.encode() not in line:
        raise RuntimeError(
            "The dtrees source files changed after the scheduler started. Restart the scheduler."
        )


def _stop_compiler_process() -> None:
    if _compiler_processes:
        _compiler_processes.pop().communicate()  # Closing its input ends its loop.


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@functools.cache
def _compute_source_fingerprint(source_path: Path) -> str:
    """Hash a source file, its transitive project imports, Numba's version and NUMBA_BOUNDSCHECK."""
    visited, pending = set(), [source_path]
    while pending:
        path = pending.pop()
        # The module that stores the files has no effect on the machine code.
        if path not in visited and path != Path(__file__).with_name("kernel_cache.py"):
            visited.add(path)
            pending += _scan_imports(path)[1]
    digests = sorted(_scan_imports(path)[0] for path in visited)
    return _compute_digest(repr((digests, numba.__version__, _numba.config.BOUNDSCHECK)))


@functools.cache
def _scan_imports(path: Path) -> tuple[str, list[Path]]:
    """Return a file's digest and the project files that it imports at module level."""
    text = path.read_text(encoding="utf-8")
    imported_paths: list[Path] = []
    for package, submodule in _PROJECT_IMPORT.findall(text):
        spec = find_spec(package)
        assert spec is not None
        assert spec.origin is not None
        module_path = Path(spec.origin).parent.joinpath(*submodule.split("."))
        imported_paths += (
            module_path.glob("*.py") if module_path.is_dir() else [module_path.with_suffix(".py")]
        )
    return _compute_digest(text), imported_paths


def emit_pause(builder: ir.IRBuilder) -> None:
    """Emit the x86 pause instruction, which yields the core to its other hardware thread."""
    if binding.get_process_triple().startswith("x86_64"):
        function_type = ir.FunctionType(ir.VoidType(), [])
        pause = builder.module.declare_intrinsic("llvm.x86.sse2.pause", fnty=function_type)
        builder.call(pause, [])


def emit_bounds_check(
    context: Any, builder: ir.IRBuilder, array_type: Any, array: Any, start: Any, length: int
) -> None:
    """With NUMBA_BOUNDSCHECK=1, check that `array[start + length - 1]` is in bounds."""
    if context.enable_boundscheck:
        size = context.make_array(array_type)(context, builder, array).nitems
        do_boundscheck(context, builder, builder.add(start, start.type(length - 1)), size)


def is_x86_without_avx512(context: Any) -> bool:
    """Return whether the target is an x86 CPU without AVX-512DQ, where 64-bit SIMD is slow."""
    triple, _, features = context.codegen().magic_tuple()
    return triple.startswith("x86_64") and "+avx512dq" not in features


def has_avx2(context: Any) -> bool:
    """Return whether the target CPU supports AVX2."""
    return "+avx2" in context.codegen().magic_tuple()[2]
