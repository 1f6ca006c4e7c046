"""The user's source and the code made from it, each line of which knows the source line that it came from."""

from __future__ import annotations

import ast
import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tegula import ir
from tegula.compiler import Translation
from tegula.errors import Loc
from tegula.toolchain import nvrtc

_LINE_DIRECTIVE = re.compile(r'^#line (\d+) (".*")$', re.MULTILINE)
_PTX_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"[^"]*tegula-source-(\d+)"', re.MULTILINE)
_PTX_PLACE = re.compile(r"\.loc\s+(\d+ \d+ \d+)(?:.*inlined_at (\d+ \d+ \d+))?")
_PTX_NOTABLE = re.compile(
    r"(?<![\w.$%])(wgmma\.mma_async|mma\.sync|cp\.async\.(?:bulk\.tensor|c[ag])|(?:ld|st)matrix|atom|red|shfl|bar\.sync"
    r"|(?:ld|st)(?:\.\w+)*?\.(?:global|shared|local))((?:\.[\w:]+)*)\s"
)
_PTX_PADDING = re.compile(r"\.(?:sync\.aligned|mbarrier::\w+::bytes|bulk_group|tile)\b")
_IR_PLACE = re.compile(r"""  # ('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"):(\d+)(?: from .*)?$""")


class Line(NamedTuple):
    text: str
    loc: Loc | None


@dataclass(frozen=True)
class Instruction:
    """How often an instruction stands in the PTX of a source line."""

    name: str
    count: int
    loc: Loc | None

    @property
    def global_bytes(self) -> int:
        """What one thread moves, if it is a plain load or store of global memory."""
        found = re.fullmatch(r"(?:ld|st)\b.*\.global.*?(?:\.v(\d))?\.[a-z]+(\d+)", self.name)
        return int(found[1] or 1) * int(found[2]) // 8 if found else 0


def places(kernel: ir.Kernel) -> list[Loc]:
    """The source lines of a kernel's statements and buffers, and of the calls that led to them."""
    found: dict[Loc, None] = {}
    loc: Loc | None
    own = [buffer for buffer in ir.buffers(kernel.body) if buffer.scope is not ir.Scope.GLOBAL]
    for loc in (kernel.loc, *(stmt.loc for stmt in ir.walk(kernel.body)), *(buffer.loc for buffer in own)):
        while loc and loc.line > 0:
            found[loc], loc = None, loc.caller
    return list(found)


def excerpts(locs: Iterable[Loc]) -> dict[str, list[list[Line]]]:
    """For each file, the runs of lines that make up the functions around some places."""
    wanted: dict[str, set[int]] = defaultdict(set)
    for loc in locs:
        wanted[loc.file].add(loc.line)
    result = {}
    for file, numbers in wanted.items():
        lines, runs = linecache.getlines(file), list[list[Line]]()
        functions = list(_functions("".join(lines)))
        around = [min((f for f in functions if n in f), key=len, default=range(n, n + 1)) for n in numbers]
        for number in sorted(shown := {n for span in around for n in span if 0 < n <= len(lines)}):
            runs += [] if number - 1 in shown else [[]]
            runs[-1].append(Line(lines[number - 1].rstrip(), Loc(file, number)))
        result[file] = runs
    return result


def _functions(source: str) -> Iterator[range]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, RecursionError):  # a notebook's cell may hold more than Python
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first = min((decorator.lineno for decorator in node.decorator_list), default=node.lineno)
            yield range(first, (node.end_lineno or first) + 1)


def _files(translation: Translation) -> dict[str, str]:
    """Each source file, by the way that `#line` spells it."""
    from tegula.codegen import syntax

    return {str(syntax.string(loc.file)): loc.file for loc in places(translation.lowered)}


def code_listing(translation: Translation) -> list[Line]:
    """The CUDA C++ or the C, with its `#line` directives taken out."""
    files, loc, lines = _files(translation), None, []
    for text in translation.source.splitlines():
        if (directive := _LINE_DIRECTIVE.match(text)) and directive[2] in files:
            loc = Loc(files[directive[2]], int(directive[1]))
        else:
            lines.append(Line(text, None if text.strip() == "}" else loc))
    return lines


def ir_listing(kernel: ir.Kernel) -> list[Line]:
    """The tile IR, without the layouts of its loops, which the pictures show better."""
    body = ir.transform(kernel.body, lambda stmt: replace(stmt, layout=None) if isinstance(stmt, ir.Parallel) else stmt)
    lines = []
    for text in ir.kernel_text(replace(kernel, body=body), lines=True).splitlines():
        place = _IR_PLACE.search(text)
        loc = Loc(ast.literal_eval(place[1]), int(place[2])) if place else None
        lines.append(Line(text[: place.start()] if place else text, loc))
    return lines


def assemble(translation: Translation) -> tuple[list[Line], nvrtc.Usage]:
    """The PTX, and what ptxas says of it."""
    files = _files(translation)
    numbers = {spelled: number for number, spelled in enumerate(files)}

    def renamed(directive: re.Match[str]) -> str:  # NVRTC respells paths
        known = directive[2] in numbers
        return f'#line {directive[1]} "tegula-source-{numbers[directive[2]]}"' if known else directive[0]

    output = translation.assemble(_LINE_DIRECTIVE.sub(renamed, translation.source), ("-lineinfo",))
    names = list(files.values())
    users = {own: names[int(number)] for own, number in _PTX_FILE.findall(output.ptx)}
    known: dict[str, Loc | None] = {}
    loc, lines = None, []
    for text in output.ptx.partition("\n\t.file")[0].splitlines():
        if place := _PTX_PLACE.search(text):
            file, line, _ = place[1].split()
            loc = known[place[1]] = Loc(users[file], int(line)) if file in users else known.get(place[2])
        elif text.strip() and not text.strip().endswith("inline asm"):
            lines.append(Line(text.expandtabs(4), loc))
    return lines, output.usage


def notable_instructions(ptx: Iterable[Line]) -> list[Instruction]:
    """Those that use the tensor cores or memory, or that make threads meet, in the order of the source."""
    counts = Counter(
        (_PTX_PADDING.sub("", family + rest), line.loc)
        for line in ptx
        for family, rest in _PTX_NOTABLE.findall(line.text)
    )
    found = [Instruction(name, count, loc) for (name, loc), count in counts.items()]
    return sorted(found, key=lambda each: (each.loc.file, each.loc.line) if each.loc else ("", 0))
