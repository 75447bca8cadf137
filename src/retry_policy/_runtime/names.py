"""Names for functions, modules and types that are the same in every process."""

import functools
import os
import sys
from types import ModuleType
from typing import Any


def module_name(name: str) -> str:
    """A script goes by the name that it has when imported, so its keys and records survive that."""
    if name not in ("__main__", "__mp_main__"):
        return name
    main = sys.modules.get(name)
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    return os.path.splitext(os.path.basename(getattr(main, "__file__", None) or name))[0]


def loaded_module(name: str) -> ModuleType | None:
    """The module that `module_name` gave this name to. Never imports: the name may come from a store."""
    if module_name("__main__") == name:
        return sys.modules["__main__"]
    if name in sys.modules or "." in name:
        return sys.modules.get(name)
    # A script that was run by its path may now be imported as part of a package.
    found = [module for full, module in list(sys.modules.items()) if full.endswith("." + name)]
    return found[0] if len(found) == 1 else None


def without_partials(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def full_name(thing: Any, separator: str = ".") -> str:
    thing = without_partials(thing)
    if not isinstance(getattr(thing, "__qualname__", None), str):
        thing = type(thing)
    module = module_name(str(getattr(thing, "__module__", None) or "builtins"))
    return f"{module}{separator}{thing.__qualname__}"
