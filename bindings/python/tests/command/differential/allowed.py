"""The differences from the driver that docs/command.md gives, by their names there."""

import re


def used_bytes_fall_after_free(found):
    return (
        found.step == "free_pooled_at_once"
        and "USED_MEM_CURRENT" in found.call
        and found.found == "0 0:8"
    )


def plain_memory_cannot_decompress(found):
    """The call may have asked for other attributes too, and those must agree."""
    if not re.search(r" cuPointerGetAttributes?\(.*, (plain|pitched)@", found.call):
        return False
    names = ["status", *re.findall(r"\b[A-Z][A-Z_]+\b", found.call)]
    answers = zip(names, found.expected.split(), found.found.split(), strict=False)
    return [each for each in answers if each[1] != each[2]] == [
        ("IS_HW_DECOMPRESS_CAPABLE", "1:4", "0:4")
    ]


# A test of a disagreement, or None if the program never does what would show it.
RULES = {
    "ipc-outside": None,
    "ipc-context": None,
    "ipc-freed": None,
    "huge-handle": None,
    "pool-reserve": used_bytes_fall_after_free,  # Traces hold no exact figure of reserved bytes.
    "decompression": plain_memory_cannot_decompress,
    "rare-copies": None,
}


def name_of(disagreement):
    return next((name for name, rule in RULES.items() if rule and rule(disagreement)), None)
