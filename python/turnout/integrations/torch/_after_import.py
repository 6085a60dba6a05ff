"""Runs code once another package is imported, without the seconds that importing it takes."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class _Finder:
    def __init__(self, package: str, action: Callable[[], object]) -> None:
        self._package, self._action, self._is_finding = package, action, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._package or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: object) -> None:
                execute(module)
                self._action()

            loader.exec_module = execute_and_act
        return spec


def after_import(package: str, action: Callable[[], object]) -> None:
    if package in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(package, action))
