"""Keeps JAX's caches from holding on to the plans of chains that are gone."""

from typing import TypeVar

from jax._src import util

_Class = TypeVar("_Class", bound=type)


def held_weakly(cls: _Class) -> _Class:
    """Marks the class of a primitive's parameter, of which JAX would keep the last 2,048."""
    # JAX has no public way to say so. If this one goes, only memory is lost.
    weak: set[type] = getattr(util, "weakref_cache_key_types", set())
    weak.add(cls)
    return cls
