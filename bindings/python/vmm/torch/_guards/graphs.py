"""Which guards a graph must pass before each replay."""

from collections.abc import Callable

from .._internals import captures, segments
from . import imports, tags


def checks_before_replay(
    device: int, read_graph: Callable[[], captures.Addresses]
) -> list[Callable[[], None]]:
    """A graph that cannot be read is taken to use all that it could have used."""
    of_tags = [g for g in tags.existing_guards(device) if not g.is_on or g.is_being_woken()]
    of_imports = [each for each in list(imports.guards) if each.device == device and not each.is_on]
    if (of_tags or of_imports) and (addresses := read_graph()) is not None:
        used = {segments.tag_at(device, address) for address in addresses} if of_tags else set()
        of_tags = [guard for guard in of_tags if guard.tag in used]
        of_imports = [guard for guard in of_imports if any(map(guard.covers, addresses))]
    return [each.before_use for each in of_tags] + [each.before_use for each in of_imports]
