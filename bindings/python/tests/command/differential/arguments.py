"""The arguments of a call. Each has a text for the trace, which is the same in every run."""

import struct
import zlib

from .callers import Block

UNWRITTEN = b"\xa5"


class Absent(Exception):
    """The call that should have made this argument has failed, or was left out."""


class Named:
    """An address, a handle or a constant. Its value is None while the driver has given none."""

    def __init__(self, name, value=None):
        self.name, self.value = name, value

    def __add__(self, offset):
        value = None if self.value is None else self.value + offset
        return Named(f"{self.name}+{offset}" if offset else self.name, value)

    def __str__(self):
        return self.name

    def marshal(self):
        if self.value is None:
            raise Absent
        return self.value


def marshal(argument):
    return argument if isinstance(argument, int) else argument.marshal()


class Struct:
    """A pointer to fields in the layout of the `struct` module. A field can be such a pointer."""

    def __init__(self, layout, *fields):
        self.layout, self.fields, self.block = layout, fields, None

    def __str__(self):
        return "{" + " ".join(map(str, self.fields)) + "}"

    def marshal(self):
        values = [marshal(field) for field in self.fields]
        codes = [i for i, code in enumerate(self.layout) if code.isalpha() and code != "x"]
        links = [
            (struct.calcsize("=" + self.layout[:code]), value)
            for code, value in zip(codes, values, strict=True)
            if isinstance(value, Block)
        ]
        numbers = [0 if isinstance(value, Block) else value for value in values]
        self.block = Block(struct.pack("=" + self.layout, *numbers), links)
        return self.block


class Bytes:
    def __init__(self, name, data):
        self.name, self.data = name, data

    def __str__(self):
        return self.name

    def marshal(self):
        if self.data is None:
            raise Absent
        return Block(self.data)


class Output:
    """A place that the driver writes to. `data` is None until a call has succeeded."""

    def __init__(self, size):
        self.size, self.data, self._block = size, None, None

    def __str__(self):
        return "_"

    def marshal(self):
        self._block = Block(UNWRITTEN * self.size)
        return self._block

    def collect(self):
        """Returns what the trace shows, or None."""
        self.data = bytes(self._block.data)


class Checksum(Output):
    def collect(self):
        super().collect()
        return f"crc={zlib.crc32(self.data):08x}"


class Answer(Output):
    """A number, which the trace shows as `describe` words it, and with the bytes that it took."""

    def __init__(self, describe=str):
        super().__init__(16)
        self.describe, self.value = describe, None

    def collect(self):
        super().collect()
        written = len(self.data.rstrip(UNWRITTEN))
        if written == 0:
            return "unwritten"
        width = 1 << (written - 1).bit_length()
        self.value = int.from_bytes(self.data[:width], "little")
        return f"{self.describe(self.value)}:{width}"


class Fields(Output):
    def __init__(self, layout):
        super().__init__(struct.calcsize("=" + layout))
        self.layout = layout

    def collect(self):
        super().collect()
        return "{" + " ".join(map(str, struct.unpack("=" + self.layout, self.data))) + "}"


class New(Output):
    """Takes the value of a new object. An address must be a multiple of `alignment`."""

    def __init__(self, target, alignment=1):
        super().__init__(8)
        self.target, self.alignment = target, alignment

    def __str__(self):
        return f"&{self.target}"

    def collect(self):
        super().collect()
        value = int.from_bytes(self.data, "little")
        if value == 0 or self.data == UNWRITTEN * 8:
            return "null" if value == 0 else "unwritten"
        self.target.value = value
        return "misaligned" if value % self.alignment else None


def outputs_among(arguments):
    for argument in arguments:
        if isinstance(argument, Output):
            yield argument
        elif isinstance(argument, Struct):
            yield from outputs_among(argument.fields)


def one_of(*candidates):
    """Describes a handle by the name of the first candidate that has it."""

    def describe(value):
        names = (each.name for each in candidates if each is not None and each.value == value)
        return next(names, "other" if value else "null")

    return describe


def inside(buffer):
    """Describes an address by its offset in `buffer`."""

    def describe(value):
        if buffer.value is not None and 0 <= value - buffer.value < buffer.size:
            return str(buffer + (value - buffer.value))
        return "other" if value else "null"

    return describe


def with_note(text, note):
    """A note is for the reader of a trace. No comparison looks at it."""
    return f"{text}[{note}]"
