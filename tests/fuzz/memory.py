"""Memory under several names, copies that overlap themselves, and trips of a parallel loop that meet at an element."""

import numpy as np


def aliased_pointers(case):
    """Triton: loads and stores through views of one tensor, which may reach past their own ends."""
    size, dtype = case.pick(32, 64, 128, 256), case.pick("int32", "float32", "int16")
    memory = case.memory(case.integers(3 * size), dtype)
    starts = {name: case.pick(0, 0, 1, 4, size // 2, size, size + 8, 2 * size) for name in "pq"}
    for name, start in starts.items():
        case.view(name, memory, slice(start, start + case.pick(1, size)))
    case.add(f"at$ = tl.arange(0, {size})")
    if case.chance(0.25):
        case.add("r$ = p$", f"if {case.scalar('flag', flag := case.pick(0, 2))} > 0:", "    r$ = q$")
        starts["r"] = starts["pq"[flag > 0]]
    at, steps = np.arange(size), []
    orders = "at$", "at$", "(at$ ^ 1)", f"({size - 1} - at$)", f"(at$ + 33) % {size}"
    limit, trips = case.pick(size, size - 3), case.pick(1, 1, 2, 3)
    mask = f", mask=at$ < {case.scalar('n', limit)}" if limit < size else ""
    with case.under(f"for _ in {'range' if trips > 1 else 'tl.static_range'}({trips})"):
        for _ in range(case.pick(1, 1, 2)):
            *loads, store = ((case.pick(*starts), case.pick(*orders)) for _ in range(case.pick(2, 3)))
            value = " + ".join(f"tl.load({name}$ + {order})" for name, order in loads)
            case.add(f"tl.store({store[0]}$ + {store[1]}, {value} + 1{mask})")
            steps.append([starts[name] + eval(order.replace("$", ""), {"at": at}) for name, order in (*loads, store)])
    for *loads, store in steps * trips:
        memory.after[store[:limit]] = (sum(memory.after[places] for places in loads) + 1)[:limit]


def overlapping_copies(case):
    """TileLang: a copy between two slices of one buffer, or between two tensors that are views of one."""
    scope = case.pick("global", "global", "views", "shared", "fragment", "local")
    shapes = [(40,), (200,), (12, 20), (9, 64)] + [(5000,), (70, 48)] * (scope in ("global", "views"))
    shape, dtype = (12,) if scope == "local" else case.pick(*shapes), case.pick("float32", "float16", "int8")
    memory = case.memory(case.integers(shape, -99, 99), dtype)
    extents = [side - case.rng.randint(1, min(side // 2, 9)) for side in shape]
    corners = [[case.rng.randint(0, side - extent) for side, extent in zip(shape, extents, strict=True)] for _ in "st"]
    if scope == "views":
        extents[1:], corners = shape[1:], [corner[:1] + [0] * len(shape[1:]) for corner in corners]
    source, target = (tuple(slice(at, at + n) for at, n in zip(corner, extents, strict=True)) for corner in corners)
    memory.after[target] = memory.before[source]
    if scope == "views":
        case.view("x", memory, source)
        case.view("y", memory, target)
        rows = ", ".join([f"0:{case.scalar('n', extents[0])}", *":" * len(shape[1:])])
        case.add(case.pick("T.copy(x$, y$)", f"T.copy(x$[{rows}], y$[{rows}])"))
        return
    case.view("x", memory)
    if case.chance(0.4):
        axis = case.rng.randrange(len(shape))
        extents[axis] = case.scalar("n", extents[axis])
    if case.chance(0.3):
        corners[1][0] = case.scalar("start", corners[1][0])
    name = "x$" if scope == "global" else "tile$"
    slices = (", ".join(f"{at}:{at} + {n}" for at, n in zip(corner, extents, strict=True)) for corner in corners)
    copy = f"T.copy({', '.join(f'{name}[{each}]' for each in slices)})"
    if scope == "global":
        case.add(copy)
        return
    case.add(f"tile$ = T.alloc_{scope}({shape}, {dtype!r})")
    with case.under("if t == 3" if scope == "local" else "if True"):
        case.add("T.copy(x$, tile$)", copy, "T.copy(tile$, x$)")


def meeting_trips(case):
    """TileLang: a parallel loop of two variables updates elements that fewer variables, or the data, choose."""
    rows, columns, dtype = case.pick(4, 8, 12), case.pick(4, 8, 24), case.pick("int8", "int16", "int32", "float32")
    size, scope = 32, case.pick("global", "shared", "fragment")
    names = {"x": case.integers((rows, columns), -3, 3), "keys": case.integers(rows, 0, 3), "n": case.pick(2, 3, 5)}
    case.tensor("x", names["x"], dtype)
    case.tensor("keys", names["keys"], "int32")
    case.scalar("n", names["n"])
    out = case.tensor("out", case.integers(size), dtype)
    index = case.pick("0", "i", "j", "(i + j) % 32", "i // 2", "j % 3", "keys$[i]", "keys$[i] * 8 + j % 8", "j // n$")
    guard = case.pick("True", "True", "i == j", "j == 1", "j == keys$[i]", "j < n$", "x$[i, j] > 0", "i + j == n$")
    forms = "{} + x$[i, j]", "{} + 1", "{} - x$[i, j]", "x$[i, j] + {}", "max({}, x$[i, j] + j)"
    name = "out$" if scope == "global" else "totals$"
    element, form = f"{name}[{index}]", case.pick(*forms)
    if scope != "global":
        case.add(f"totals$ = T.alloc_{scope}(({size},), {dtype!r})", "T.copy(out$, totals$)")
    with case.under(f"for i, j in T.Parallel({rows}, {columns})"), case.under(f"if {guard}"):
        if case.chance(0.3):
            case.add(f"old$ = {element}", f"{element} = {form.format('old$')}")
        else:
            case.add(f"{element} = {form.format(element)}")
    if scope != "global":
        case.add("T.copy(totals$, out$)")
    trip = compile(f"if {guard}: out[{index}] = {form.format(f'out[{index}]')}".replace("$", ""), "trip", "exec")
    for i, j in np.ndindex(rows, columns):
        exec(trip, {**names, "out": out, "i": i, "j": j})
    out[:] = out.astype(dtype)
