"""Loading a user's function from its place, such as `checks.py:is_polite` or `package.module:function`."""

import pkgutil
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cargo_prefect.api.errors import InputError


def load_function(place: str, what: str, locate: Callable[[str], Path] = Path) -> Callable[..., Any]:
    """Run the file or import the module that `place` names, and return its function.

    Args:
        what: What the function is for, as an error should call it.
        locate: Resolves a file's path.
    """
    module, _, name = place.rpartition(":")
    if not (module and name.isidentifier()):
        raise InputError(f"Give {what} as FILE.py:FUNCTION or MODULE:FUNCTION, not as {place!r}.")
    try:
        is_file = module.endswith(".py")
        found = runpy.run_path(str(locate(module))).get(name) if is_file else pkgutil.resolve_name(place)
    except Exception as error:  # It is the user's own code that runs.
        raise InputError(f"Cannot load {what} {place!r}: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise InputError(f"Cannot load {what} {place!r}: it is not a function.")
    return found  # type: ignore[no-any-return]
