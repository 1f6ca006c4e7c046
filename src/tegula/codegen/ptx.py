"""Wrapping a PTX instruction in a C++ function, with its operand list generated from a short signature.

A signature lists operands as `kind name`, and the instruction mentions each as `$name`. A kind is a scalar type, or
`shared`, `global` or `map` for an address, or `type[count]` for a pointer to registers. A leading `=` or `+` marks
registers that are written or updated, and a scalar with `=` is the function's result.
"""

from __future__ import annotations

import re
import textwrap
from string import Template

_CONSTRAINTS = {"bool": "r", "u16": "h", "int": "r", "u32": "r", "i64": "l", "u64": "l", "float": "f"}
_POINTERS = {"shared": "const void*", "global": "const void*", "map": "const tg_tensor_map*"}
_OPERAND = re.compile(r"([=+]?)(\w+)(?:\[(\d+)\])? (\w+)")
_WIDTH = 116


def wrapper(function: str, instruction: str, signature: str = "", touches_memory: bool = True) -> str:
    """The definition of a function that runs one instruction."""
    parameters: list[str] = []
    outputs: dict[str, list[str]] = {}
    inputs: dict[str, list[str]] = {}
    returns, result = "void", ""
    for mode, kind, count, name in _OPERAND.findall(signature):
        if count:
            const = "" if mode else "const "
            parameters.append(f"{const}void* {name}")
            values = [f"(({const}{kind}*){name})[{index}]" for index in range(int(count))]
        elif mode:
            returns, result, values = kind, name, [name]
        else:
            parameters.append(f"{_POINTERS.get(kind, kind)} {name}")
            values = [f"tg_shared_address({name})" if kind == "shared" else f"(u32){name}" if kind == "bool" else name]
        constraint = "r" if kind == "shared" else _CONSTRAINTS.get(kind, "l")
        (outputs if mode else inputs)[name] = [f'"{mode}{constraint}"({value})' for value in values]

    numbers, first = {}, 0
    for name, operands in (outputs | inputs).items():
        numbers[name] = ", ".join(f"%{first + index}" for index in range(len(operands)))
        first += len(operands)
    text = Template(instruction.replace("%", "%%")).substitute(numbers)
    lists = [", ".join(operand for operands in side.values() for operand in operands) for side in (outputs, inputs)]
    statement = _statement(text, [*lists, '"memory"'] if touches_memory else lists)
    lines = [f"  {returns} {result};", statement, f"  return {result};"] if result else [statement]
    return "\n".join([f"TG_FN {returns} {function}({', '.join(parameters)}) {{", *lines, "}"])


def _statement(text: str, lists: list[str]) -> str:
    if len(line := f'  asm volatile("{text}" : {" : ".join(lists)});'.replace(":  ", ": ")) <= _WIDTH:
        return line
    rows = [f'"{row}"' for row in textwrap.wrap(text, _WIDTH - 8, drop_whitespace=False, break_on_hyphens=False)]
    for operands in lists:
        rows += textwrap.wrap(f": {operands}", _WIDTH - 6, subsequent_indent="  ", break_long_words=False)
    return "  asm volatile(\n" + textwrap.indent("\n".join(rows if text else ['""', *rows]), "      ") + ");"
