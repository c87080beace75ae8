"""Finds the installed backends. Oarlock's own are entry points like any other."""

from __future__ import annotations

import functools
from importlib import metadata

from oarlock_compiler.backend.base import API_VERSION, Backend
from oarlock_dialects.errors import CompileError

GROUP = "oarlock.backends"


@functools.cache
def installed_backends() -> dict[str, list[metadata.EntryPoint]]:
    """The packages that claim each name. None can take a name of Oarlock's own."""
    claims: dict[str, list[metadata.EntryPoint]] = {}
    for entry in metadata.entry_points(group=GROUP):
        claims.setdefault(entry.name, []).append(entry)
    return {
        name: [entry for entry in entries if _is_built_in(entry)] or entries
        for name, entries in sorted(claims.items())
    }


def find_backend(target: str) -> Backend:
    """`target` is `name` or `name:variant`. Only that backend is imported."""
    name, colon, variant = target.partition(":")
    if name not in installed_backends() or (colon and not variant):
        raise CompileError(
            f"unknown target {target!r}; choose {', '.join(installed_backends())} or a variant of "
            "one, such as cuda:sm_90"
        )
    return backend_class(name)(variant)


def backend_class(name: str) -> type[Backend]:
    entry, *rivals = installed_backends()[name]
    if rivals:
        packages = " and ".join(sorted(map(package_of, (entry, *rivals))))
        raise CompileError(f"the backend {name} is claimed by {packages}; keep one of them")

    def refusal(cause: str) -> CompileError:
        return CompileError(f"the backend {name}, from {package_of(entry)}, {cause}")

    try:
        found = entry.load()
    except (Exception, SystemExit) as error:
        raise refusal(f"cannot be imported: {type(error).__name__}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise refusal(f"names {entry.value}, which is no subclass of Backend")
    if (version := getattr(found, "api_version", None)) != API_VERSION:
        stated = "states no api_version" if version is None else f"has api_version {version!r}"
        raise refusal(
            f"{stated}, but this Oarlock has version {API_VERSION} of the backend API; "
            "install a release of it that matches"
        )
    if missing := sorted(found.__abstractmethods__):
        raise refusal(f"lacks the methods {', '.join(missing)}")
    return found


def import_backends() -> list[str]:
    """Makes their passes and dialects known. Returns why each of the others cannot be imported."""
    failures = []
    for name in installed_backends():
        try:
            backend_class(name)
        except CompileError as error:
            failures.append(str(error))
    return failures


def package_of(entry: metadata.EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module


def _is_built_in(entry: metadata.EntryPoint) -> bool:
    return entry.module.startswith("oarlock_compiler.")
