"""What a call reads: the user's functions are entered, and a library's are judged by their `Role`."""

from __future__ import annotations

import functools
import io
import itertools
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import TYPE_CHECKING, Any

from tegula.frontend.origins import Origin, Role, full_name, origin_of, role_of
from tegula.frontend.values import CONTAINERS, is_value
from tegula.frontend.watch import is_pinned
from tegula.runtime import placement

if TYPE_CHECKING:
    from tegula.frontend.recorder import Recorder

_MEMOIZED = type(functools.cache(int))


def is_function(value: object) -> bool:
    """Whether it is a function or a callable object of a library, as opposed to data."""
    is_wrapper = isinstance(value, partial) or origin_of(value) is Origin.USER
    return isinstance(value, FunctionType) or (callable(value) and not is_wrapper)


def behind(recorder: Recorder, function: Any) -> list[Any]:
    """Prepare for a library to call a function, and give the objects that it may then read."""
    if origin_of(function) is Origin.USER:
        recorder.adopt(function)
        return []
    if hasattr(function, "__wrapped__"):
        return [recorder.attribute(function, "__wrapped__")]
    if role_of(name := full_name(function)) in (Role.PLACE, Role.QUERY, Role.UNKNOWN) or name in _SPECIAL_READERS:
        recorder.give_up(f"nothing tells what {name} reads")
    return _receiver(recorder, function)


def callee(recorder: Recorder, function: Any, is_used: bool) -> Any:
    """What to call in a function's place: the function itself, wherever the call needs no more attention."""
    origin = origin_of(function)
    if origin is Origin.LANGUAGE:
        return function if hasattr(function, "_passes_arguments_on") else partial(_pure, recorder, function, [])
    if isinstance(function, MethodType):
        inner, receiver = (recorder.attribute(function, name) for name in ("__func__", "__self__"))
        return function if (chosen := callee(recorder, inner, is_used)) is inner else partial(chosen, receiver)
    if isinstance(function, partial):
        inner, args, kwargs = (recorder.attribute(function, name) for name in ("func", "args", "keywords"))
        return partial(callee(recorder, inner, is_used), *recorder.iterated(args), **recorder.iterated(kwargs))
    if origin is Origin.USER:
        return _users(recorder, function)
    if isinstance(function, _MEMOIZED):
        return partial(_memoized, recorder, function)
    if not callable(function):
        return function
    name, receiver = full_name(function), _receiver(recorder, function)
    if not is_used and any(type(each) in CONTAINERS and recorder.tape.tracks(each) for each in receiver):
        recorder.about_to_change(*receiver)
        return function
    if (special := _SPECIAL.get(name)) and not hasattr(function, "__objclass__"):
        return partial(special, recorder, function, *receiver)
    if (role := role_of(name)) is Role.BLIND:
        return function
    if role is Role.UNKNOWN and (is_used or name == "builtins.exec"):
        recorder.give_up(f"nothing tells what {name} reads")
        return function  # it may look at its caller's frame
    return partial(_library, recorder, function, receiver, role, is_used)


def _receiver(recorder: Recorder, function: Any) -> list[Any]:
    """Watch which of a library's functions this is, and give the object that it is bound to, if any."""
    if not isinstance(function, BuiltinMethodType | MethodWrapperType) or is_pinned(function):
        recorder.identify(function)
        return []
    recorder.attribute(function, "__name__")
    return [recorder.attribute(function, "__self__")]


def _users(recorder: Recorder, function: Any) -> Any:
    if isinstance(function, FunctionType):
        recorder.adopt(function)
        return function
    if recorder.runs_users_code(type(function), "__call__") or not callable(function):
        return function
    if isinstance(function, type):
        return _constructor(recorder, function)
    return partial(callee(recorder, type(function).__call__, True), function)  # such as that of `torch.nn.Module`


def _constructor(recorder: Recorder, kind: Any) -> Any:
    is_followed = recorder.runs_users_code(kind, "__new__", "__init__")
    recorder.runs_users_code(kind, "__post_init__", "__setattr__")
    if not hasattr(kind, "__dataclass_fields__") and not hasattr(kind, "_fields"):
        return kind if is_followed else partial(_pure, recorder, kind, [])
    for field in getattr(kind, "__dataclass_fields__", {}).values():  # the generated method only stores its arguments
        if callable(field.default_factory):
            recorder.tape.hold(field.default_factory)
            recorder.whole(field.default_factory)
    generated = kind.__new__ if hasattr(kind, "_fields") else kind.__init__
    for default in getattr(generated, "__defaults__", None) or ():
        recorder.tape.hold(default)
    return kind


def _pure(recorder: Recorder, function: Any, receiver: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    recorder.whole(None, *receiver, *args, *kwargs.values())
    with recorder.in_library():
        return function(*args, **kwargs)


def _query(recorder: Recorder, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    keywords = "**{{" + "{}: {}, " * len(kwargs) + "}}" if kwargs else ""
    operands = function, *args, *itertools.chain(*kwargs.items())
    return recorder.ask("{}(" + "{}, " * len(args) + keywords + ")", lambda *_: function(*args, **kwargs), *operands)


def _memoized(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function under `functools.cache` answers for itself."""
    if all(map(recorder.can_ask_with, (function, *args, *kwargs.values()))):
        return _query(recorder, function, args, kwargs)
    return _pure(recorder, function, [function], *args, **kwargs)


def _library(
    recorder: Recorder, function: Any, receiver: list[Any], role: Role, is_used: bool, /, *args: Any, **kwargs: Any
) -> Any:
    operands, name = [*receiver, *args, *kwargs.values()], full_name(function)
    if role is Role.SHALLOW:
        for operand in operands:
            recorder.whole(operand) if callable(operand) else recorder.iterated(operand)
        return function(*args, **kwargs)
    if role is Role.PLACE:
        for variable in (placement.VARIABLE, "TEGULA_NUM_THREADS"):
            recorder.environment(variable, "")
        _query(recorder, placement.current_gpu, (), {})
        recorder.whole([operand for operand in operands if getattr(operand, "__dict__", True)])
        return function(*args, **kwargs)
    if role is Role.PURE or (role is Role.QUERY and operands and _is_own_data(recorder, operands[0], name)):
        if name.startswith("torch._VariableFunctionsClass"):
            _query(recorder, sys.modules["torch"].get_default_dtype, (), {})
        wrapper = [function] if hasattr(function, "__wrapped__") and isinstance(function, FunctionType) else []
        return _pure(recorder, function, receiver + wrapper, *args, **kwargs)
    if all(map(recorder.can_ask_with, operands)):
        if role is Role.QUERY:
            return _query(recorder, function, args, kwargs)
        if not is_used and not any(map(callable, operands)):  # it is given nothing through which to answer
            return function(*args, **kwargs)
    recorder.give_up(f"nothing tells what {name} reads")
    return function(*args, **kwargs)


def _is_own_data(recorder: Recorder, first: object, name: str) -> bool:
    """Whether a query is put only to an object that the trace made, as in `tensor.size()`."""
    return not recorder.can_ask_with(first) and ("Tensor" in name or name.startswith(("numpy", "builtins", "coll")))


# The builtins that are spellings of a hook.


def _getattr(recorder: Recorder, _: Any, owner: Any, name: str, *default: Any) -> Any:
    is_plain = recorder.tape.tracks(owner) and origin_of(owner) is Origin.LIBRARY
    if default and is_plain and is_value(default) and not hasattr(owner, name):  # it may come to hold the default
        return recorder.ask("getattr({}, {}, {})", getattr, owner, name, *default)
    try:
        return recorder.attribute(owner, name)
    except AttributeError:
        if default:
            return default[0]
        raise


def _hasattr(recorder: Recorder, _: Any, owner: Any, name: str) -> bool:
    return _getattr(recorder, _, owner, name, recorder) is not recorder


def _len(recorder: Recorder, _: Any, owner: Any) -> int:
    return recorder.look_up("len({})", len, ["__len__"], owner)


def _bool(recorder: Recorder, _: Any, value: Any = False) -> bool:
    return bool(recorder.tested(value))


def _get(recorder: Recorder, _: Any, owner: Any, key: Any, default: Any = None) -> Any:
    if not recorder.look_up("dict.__contains__({}, {})", dict.__contains__, (), owner, key):
        return default
    return recorder.look_up("dict.get({}, {})", dict.get, (), owner, key)


def _keep(recorder: Recorder, function: Any, owner: Any, key: Any, *value: Any) -> Any:
    """Putting something into a set or a dict."""
    recorder.contains(key, owner)
    if recorder.tape.tracks(owner) and value and key in owner:
        return recorder.item(owner, key)
    return function(key, *value)


def _globals(recorder: Recorder, _: Any) -> dict[str, Any]:
    recorder.tape.hold(module := sys._getframe(1).f_globals)
    return module


def _vars(recorder: Recorder, _: Any, *owner: Any) -> Any:
    return recorder.attribute(owner[0], "__dict__") if owner else sys._getframe(1).f_locals


def _open(recorder: Recorder, function: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    """A file that is opened for reading is read again at each launch, and compared."""
    if "r" in mode or "+" in mode:
        if isinstance(file, str | os.PathLike) and not (os.path.exists(file) and not os.path.isfile(file)):
            _query(recorder, Path.read_bytes, (Path(file),), {})
        else:
            recorder.give_up(f"nothing tells what {file!r} will give")
    return function(file, mode, *args, **kwargs)


_SPECIAL: Mapping[str, Callable[..., Any]] = {
    "builtins.getattr": _getattr,
    "builtins.hasattr": _hasattr,
    "builtins.setattr": lambda recorder, _, owner, name, value: setattr(recorder.assigned(owner, name), name, value),
    "builtins.len": _len,
    "builtins.bool": _bool,
    "builtins.dict.get": _get,
    "builtins.dict.setdefault": _keep,
    "builtins.set.add": _keep,
    "builtins.vars": _vars,
    "builtins.globals": _globals,
    **dict.fromkeys(map(full_name, (io.open, Path.open)), _open),
}
_SPECIAL_READERS = frozenset(name for name, special in _SPECIAL.items() if special in (_globals, _open))
