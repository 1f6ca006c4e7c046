"""Pictures of a kernel's pipeline, its shared memory and its occupancy."""

from __future__ import annotations

from collections.abc import Iterator

from tegula import ir
from tegula.explain import wording
from tegula.explain.explanation import Explanation
from tegula.explain.markup import Html, Links, colour, tag
from tegula.explain.pipeline import Pipeline, Ring, Role, Step, flattened


def _share(part: int, whole: int) -> str:
    return f"{100 * part / max(whole, 1):.3f}%"


def pipeline_picture(pipeline: Pipeline, links: Links) -> list[Html]:
    """The rings, and beneath them a column for each role. A ring's colour marks the steps that use it."""
    largest = max((ring.slots * ring.slot_bytes for ring in pipeline.rings), default=0)

    def ring_row(number: int, ring: Ring) -> Html:
        slot = tag(f"span.{colour(number)}", wording.size(ring.slot_bytes))
        return tag(
            "tr",
            tag("td", tag("code", ring.name)),
            tag(
                "td.wide",
                tag("div.slots", [slot] * ring.slots, style=f"width: {_share(ring.slots * ring.slot_bytes, largest)}"),
            ),
            tag("td.dim", f"{wording.counted(ring.slots, 'slot')}, by {ring.filled_by}"),
            data_at=links.keys(*(s.locs[0] for r in pipeline.roles for s in flattened(r.steps) if s.ring == ring)),
        )

    rings = tag("div.card", tag("h3", "Rings"), tag("table", (ring_row(*each) for each in enumerate(pipeline.rings))))
    roles = sorted(pipeline.roles, key=lambda role: role.name != "producer")
    columns = tag("div.roles", (_role(role, pipeline.rings, links) for role in roles))
    return [rings, columns] if pipeline.rings else [columns]


def _role(role: Role, rings: tuple[Ring, ...], links: Links) -> Html:
    lanes = list(dict.fromkeys(name for step in flattened(role.steps) for name in step.running))

    def rows(steps: tuple[Step, ...], depth: int) -> Iterator[Html]:
        for step in steps:
            flights = (
                tag("b.on", title=f"the product into {n} is running") if n in step.running else tag("b") for n in lanes
            )
            dot = tag(f"span.dot.{colour(rings.index(step.ring))}") if step.ring else None
            verb = None if step.inside else tag("span.verb", step.kind)
            text = tag("span.what", dot, wording.shortened(step.text, 4), title=step.text)
            yield tag(
                f"div.step.{step.kind}",
                links.label(*step.locs),
                [tag("u")] * depth,
                verb,
                text,
                flights,
                data_at=links.keys(*step.locs),
            )
            yield from rows(step.inside, depth + 1)

    registers = f", {role.registers} registers each" if role.registers else ""
    legend = f"A bar on the right is a product that is running on the tensor cores: into {', then '.join(lanes)}."
    return tag(
        f"div.card.{role.name}",
        tag("h3", role.name.capitalize(), tag("small", role.threads + registers)),
        tag("p.dim", legend) if lanes else None,
        list(rows(role.steps, 0)) or tag("p.dim", "Only scalar work."),
    )


def memory_picture(kernel: Explanation, links: Links) -> Html:
    """A row for each buffer, with its bytes drawn where they lie. Those above one another are never live together."""
    gpu, total = kernel.translation.gpu, kernel.translation.planned.shared_bytes
    assert gpu and kernel.pipeline
    rings = {buffer: (number, ring) for number, ring in enumerate(kernel.pipeline.rings) for buffer in ring.buffers}

    def row(buffer: ir.Buffer, offset: int) -> Iterator[Html]:
        number, ring = rings.get(buffer, (0, None))
        slots = [tag(f"span.{colour(number)}")] * ring.slots if ring else tag("span.plain")
        bar = tag(
            "div.slots", slots, style=f"margin-left: {_share(offset, total)}; width: {_share(buffer.nbytes, total)}"
        )
        others = [
            b
            for b, start in kernel.shared
            if b is not buffer and start < offset + buffer.nbytes and offset < start + b.nbytes
        ]
        notes = [wording.swizzle(buffer), f"shares bytes with {wording.names(others)}" if others else ""]
        yield tag(
            "div.buffer",
            tag("p", tag("code", buffer.name), " ", wording.tile(buffer), tag("small", ", ".join(filter(None, notes)))),
            tag("p.size", f"{wording.size(buffer.nbytes)} at {offset:,}"),
            tag("div.track", bar),
            data_at=links.keys(buffer.loc),
        )

    return tag(
        "div.card",
        tag("h3", "Shared memory", tag("small", f"{total:,} of {gpu.shared_per_block:,} bytes")),
        [row(*each) for each in kernel.shared] or tag("p.dim", "This kernel uses none."),
    )


def occupancy_picture(limits: dict[str, int]) -> Html:
    resident, most = min(limits.values()), max(limits.values())

    def row(name: str, blocks: int) -> Html:
        pips = [tag("span.c0" if place < resident else "span.plain") for place in range(blocks)]
        bar = tag("div.slots", pips, style=f"width: {_share(blocks, most)}")
        label = tag("strong", name) if blocks == resident else name
        return tag("tr", tag("td", label), tag("td.wide", bar), tag("td.number", str(blocks)))

    title = tag("h3", "Occupancy", tag("small", "the blocks that each resource of a multiprocessor has room for"))
    return tag("div.card", title, tag("table", (row(*each) for each in limits.items())))
