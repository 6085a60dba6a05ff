"""Wraps another library's function, at a step for which it has no hook."""

import functools
from collections.abc import Callable
from typing import Any


def wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The wrapper gets the original function as its first argument."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        is_static = isinstance(vars(owner)[name], staticmethod)
        setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)

    return install
