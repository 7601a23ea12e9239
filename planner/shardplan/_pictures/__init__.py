"""Pictures of plans. What draws them is imported at the first use, as rich is slow to load."""

import os
from collections.abc import Sequence

from shardplan._documents.write import write_atomically
from shardplan._errors import InvalidRequestError
from shardplan._schema import Fleet, Plan, PlanDiff, picture_of


def show(
    subject: object,
    *,
    table: str | None = None,
    plan: Plan | None = None,
    shape: Sequence[int] | None = None,
    devices: Sequence[int] | None = None,
    local_world_size: int | None = None,
    everything: bool = False,
    html: str | os.PathLike[str] | None = None,
) -> None:
    """Draw on standard output, or as HTML in a notebook, or into the file `html`.

    `subject` is one of these:

    - a `Plan`: its overview, or with `table`, that table's grid and why it is there;
    - a `Fleet`;
    - what `diff` returns;
    - a `Sharded` activation, whose `plan` adds the hosts;
    - an XLA sharding string: its tiles, or with a `shape`, the elements in each. `devices` is as
      for `tile_slices`, and `local_world_size`, the devices in a host, adds the hosts.

    `everything` lists every rank, table and tile, where many would be summarised.
    """
    from shardplan._pictures import changes, fleet, overview, page, tensor
    from shardplan._pictures.html import document, render
    from shardplan._pictures.table import table_picture

    options = {
        "table": (table, "a Plan", isinstance(subject, Plan)),
        "plan": (plan, "a Sharded", hasattr(subject, "tiles")),
        "shape": (shape, "an XLA sharding string", isinstance(subject, str)),
        "devices": (devices, "an XLA sharding string", isinstance(subject, str)),
        "local_world_size": (local_world_size, "an XLA sharding string", isinstance(subject, str)),
    }
    for name, (value, owner, applies) in options.items():
        if value is not None and not applies:
            raise InvalidRequestError.at(name, f"goes only with {owner}")

    if isinstance(subject, Plan) and html is not None:
        write_atomically(html, render(page.plan_page(subject, table)).text.encode())
        return
    if isinstance(subject, Fleet) and html is not None:
        write_atomically(html, render(fleet.fleet_page(subject)).text.encode())
        return
    if isinstance(subject, PlanDiff) and html is not None:
        write_atomically(html, render(changes.changes_page(subject)).text.encode())
        return
    if isinstance(subject, Plan) and table is not None:
        picture = table_picture(subject, table, everything)
    elif isinstance(subject, Plan):
        picture = overview.overview(subject, everything)
    elif isinstance(subject, Fleet):
        picture = fleet.fleet_picture(subject)
    elif isinstance(subject, PlanDiff):
        picture = changes.changes_picture(subject, everything)
    elif isinstance(subject, str) and (shape is not None or subject.lstrip().startswith("{")):
        picture = tensor.sharding_picture(subject, shape, devices, local_world_size, everything)
    elif isinstance(subject, tensor.Tiled):
        picture = tensor.sharded_picture(subject, plan, everything)
    else:
        raise InvalidRequestError.at(
            "",
            "show draws a Plan, a Fleet, a diff, a Sharded, or an XLA sharding string, and "
            f"got only a {type(subject).__name__}. Plan.load reads a plan's file",
        )
    if html is None:
        picture.display()
    else:
        write_atomically(html, document("shardplan", picture.html()).encode())


@picture_of.register
def _(plan: Plan) -> object:
    from shardplan._pictures.overview import overview

    return overview(plan)


@picture_of.register
def _(fleet: Fleet) -> object:
    from shardplan._pictures.fleet import fleet_picture

    return fleet_picture(fleet)


@picture_of.register
def _(changes: PlanDiff) -> object:
    from shardplan._pictures.changes import changes_picture

    return changes_picture(changes)
