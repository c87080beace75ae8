"""The optional dependencies."""

import importlib.util

from oarlock_runtime import Error


def require_torch_extra(purpose: str, *modules: str) -> None:
    """Refuses `purpose` if a module is missing, without the seconds that importing it takes."""
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise Error(
            f"{purpose} needs packages that are not installed: {', '.join(missing)}\n"
            "Install Oarlock with its torch extra: in a checkout, pip install '.[torch]'"
        )
