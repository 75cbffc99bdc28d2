"""Which guards a graph must pass before each replay."""

from collections.abc import Callable

from .._internals import captures, segments
from . import imports, tags

_LOWEST_CERTAIN_ADDRESS = 1 << 40


def checks_before_replay(
    device: int, read_graph: Callable[[], captures.Addresses]
) -> list[Callable[[], None]]:
    """A graph that cannot be read is taken to use all that it could have used."""
    of_tags = [guard for guard in tags.existing_guards(device) if not guard.is_on]
    of_imports = [each for each in list(imports.guards) if each.device == device and not each.is_on]
    if (of_tags or of_imports) and (found := read_graph()) is not None:
        parameters, words = found
        # Two small integers side by side can look like a low address, but hardly like a storage's.
        tables = [each.storages for each in of_tags] + [each.storages for each in of_imports]
        starts = {start for table in tables for start in table.addresses()}
        addresses = parameters + [w for w in words if w >= _LOWEST_CERTAIN_ADDRESS or w in starts]
        used = {segments.tag_at(device, address) for address in addresses} if of_tags else set()
        of_tags = [guard for guard in of_tags if guard.tag in used]
        of_imports = [guard for guard in of_imports if any(map(guard.covers, addresses))]
    return [each.before_use for each in of_tags] + [each.before_use for each in of_imports]
