"""Triton's settings. Each is an environment variable: reading a knob reads it, and setting one sets it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tegula.frontend import observe
from tegula.triton.errors import TritonError

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Knob(Generic[_T]):
    variable: str
    parse: Callable[[str], _T]
    default: str = ""

    def __get__(self, group: object, owner: object = None) -> _T:
        return self.parse(observe.current.get().environment(self.variable, self.default))

    def __set__(self, group: object, value: Any) -> None:
        if value is None:
            os.environ.pop(self.variable, None)
        else:
            os.environ[self.variable] = str(int(value) if isinstance(value, bool) else value)


def _is_on(text: str) -> bool:
    return text.lower() in ("1", "true", "on", "yes", "y")


class _Group:
    def __setattr__(self, name: str, value: Any) -> None:
        if name.endswith(("hook", "listener")) and value is not None and name not in dir(type(self)):
            raise TritonError(f"the knob {name} is not supported, so this function would never be called")
        super().__setattr__(name, value)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Undo, at the end, what was set in this group meanwhile."""
        knobs = {name: knob for name, knob in vars(type(self)).items() if isinstance(knob, _Knob)}
        saved = {name: os.environ.get(knob.variable) for name, knob in knobs.items()}
        hooks = dict(vars(self))
        try:
            yield
        finally:
            for name in [name for name in vars(self) if name.endswith("_hook")]:
                setattr(self, name, hooks.get(name, getattr(type(self), name, None)))
            for name, text in saved.items():
                setattr(self, name, text)


class HookChain:
    """Several hooks as one."""

    def __init__(self, reversed: bool = False) -> None:
        self.calls: list[Callable[..., Any]] = []
        self.reversed = reversed

    def add(self, hook: Callable[..., Any]) -> None:
        if hook not in self.calls:
            self.calls.append(hook)
        runtime.note_hooks()

    def remove(self, hook: Callable[..., Any]) -> None:
        if hook in self.calls:
            self.calls.remove(hook)
        runtime.note_hooks()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        for hook in self.calls[:: -1 if self.reversed else 1]:
            hook(*args, **kwargs)


class _Refused(HookChain):
    """A hook into a step that Tegula does not take."""

    def __set_name__(self, group: object, name: str) -> None:
        self._name = name

    def __set__(self, group: object, hook: object) -> None:
        if hook is not None and hook is not self:
            self.add(hook)

    def add(self, hook: object) -> None:
        raise TritonError(f"knobs.runtime.{self._name} is not supported: Tegula compiles and loads in steps of its own")


class _Runtime(_Group):
    debug = _Knob("TRITON_DEBUG", _is_on)
    interpret = False
    jit_cache_hook: Callable[..., Any] | None = None
    jit_post_compile_hook: Callable[..., Any] | None = None
    launch_enter_hook: Callable[..., Any] | None = HookChain()
    launch_exit_hook: Callable[..., Any] | None = HookChain(reversed=True)
    watches_launches = False
    """Whether a launch hook is set, which each launch asks."""
    kernel_load_start_hook = _Refused()
    kernel_load_end_hook = _Refused()
    add_stages_inspection_hook = _Refused()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("launch_enter_hook", "launch_exit_hook"):
            self.note_hooks()

    def note_hooks(self) -> None:
        hooks = self.launch_enter_hook, self.launch_exit_hook
        self.watches_launches = any(hook.calls if isinstance(hook, HookChain) else hook for hook in hooks)


class _Language(_Group):
    fp32_default = _Knob("TRITON_F32_DEFAULT", lambda text: text or None)
    default_fp_fusion = _Knob("TRITON_DEFAULT_FP_FUSION", _is_on, default="1")


class _Autotuning(_Group):
    print = _Knob("TRITON_PRINT_AUTOTUNING", _is_on)


runtime, language, autotuning = _Runtime(), _Language(), _Autotuning()
