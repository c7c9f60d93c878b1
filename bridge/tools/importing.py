"""Finds a user's function or class. Whatever its module does, the outcome is a `ValueError`."""

import importlib
import inspect
import subprocess
import sys
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

IMPORT_DEADLINE_S = 20
_SURVIVED = 86  # an exit code that a module is unlikely to choose itself
_TRIAL = f"""
import importlib, os, signal, sys
name, deadline_s, *sys.path = sys.argv[1:]
del sys.argv[1:]
signal.alarm(int(deadline_s) + 1)  # in case the bridge is no longer there to end it
try:
    importlib.import_module(name)
finally:
    os._exit({_SURVIVED})
"""


@dataclass(frozen=True)
class Function:
    """A user's function. Two are equal if they come from the same place."""

    folder: Path
    path: str
    call: Callable[..., Any] = field(compare=False)
    signature: inspect.Signature = field(compare=False)


def import_function(path: str, folder: Path, *, is_reload: bool) -> Function:
    function = import_callable(path, folder, "function", is_reload=is_reload)
    try:
        # Its annotations may name what is imported only for a type checker.
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        return Function(folder, path, function, signature)
    except ValueError, TypeError:
        raise ValueError("does not state its parameters; wrap it in a function of yours") from None


def import_callable(path: str, folder: Path, kind: str, *, is_reload: bool) -> Callable[..., Any]:
    """`kind` is what an error calls it."""
    module_name, _, name = path.rpartition(":" if ":" in path else ".")
    module_name = module_name.removesuffix(".py")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    was_loaded = module_name in sys.modules
    if is_reload and not was_loaded:
        _try_in_child_process(module_name)
    try:
        module = importlib.import_module(module_name)
        found: Callable[..., Any] | None = getattr(module, name, None)
        source = getattr(module, "__file__", None) or module_name
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and not is_reload:
            raise  # Ctrl-C during a slow start
        raise ValueError(
            f"importing {module_name} from {folder} failed: {type(error).__name__}: {error}"
        ) from None
    if not callable(found):
        own_file = folder / f"{module_name}.py"
        if own_file.exists() and source != str(own_file):
            raise ValueError(f"{own_file} has the name of another module; rename it")
        advice = "; if it is new, restart, as code is loaded once" if is_reload else ""
        raise ValueError(f"{source} has no {kind} {name}{advice}")
    return found


def _try_in_child_process(module_name: str) -> None:
    """An import that crashes or keeps the interpreter's lock would take the live calls with it.

    One that merely raises is harmless, and is left for the real import to report.
    """
    command = [sys.executable, "-c", _TRIAL, module_name, str(IMPORT_DEADLINE_S), *sys.path]
    nowhere = subprocess.DEVNULL
    try:
        trial = subprocess.run(
            command, stdin=nowhere, stdout=nowhere, stderr=nowhere, timeout=IMPORT_DEADLINE_S
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"importing {module_name} takes over {IMPORT_DEADLINE_S} s") from None
    if trial.returncode != _SURVIVED:
        raise ValueError(f"importing {module_name} ends the process (code {trial.returncode})")
