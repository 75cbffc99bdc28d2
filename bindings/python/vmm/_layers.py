"""The layers that a `WeightStreamer` is given, and their translation for C."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from ._buffer import Buffer
from ._errors import InvalidArgument
from ._options import File, native_file
from ._sizes import Size, parse_size

if TYPE_CHECKING:
    from ._native import _File, _Layer, _Part


@dataclass(frozen=True)
class LayerPart:
    """`size` bytes at `offset` in a layer, such as one tensor, from either `data` or `file`.

    `data` is a `Buffer`, an address in host or device memory, or a contiguous buffer on the host.
    It is read only while the streamer is constructed. `file` and `immutable` are as for `load`.
    """

    offset: Size
    size: Size
    data: Any = None
    _: KW_ONLY
    file: File | None = None
    file_offset: Size = 0
    immutable: bool = False


@dataclass(frozen=True)
class StreamedLayer:
    """Weights that are used together. Bytes that are in none of the `parts` are zeros.

    Layers that are in use at the same time need different `slot` numbers. One that is
    `always_resident` can be read without a use, and written.
    """

    size: Size
    parts: Sequence[LayerPart] = ()
    _: KW_ONLY
    slot: int = 0
    always_resident: bool = False


def native_layers(layers: Iterable[StreamedLayer]) -> tuple[list[_Layer], list[_File]]:
    """The layers, and the files that their parts refer to by index."""
    files: list[_File] = []
    indices: dict[tuple[bytes, int, bool], int] = {}

    def index_of(file: File, immutable: bool) -> int:
        path, read = native_file(file)
        index = indices.setdefault((path, id(read), immutable), len(files))
        if index == len(files):
            files.append((path, read, immutable))
        return index

    def native_part(part: LayerPart) -> _Part:
        if (part.data is None) == (part.file is None):
            raise InvalidArgument("a part of a layer must have either data or a file")
        offset, size = parse_size(part.offset), parse_size(part.size)
        if part.file is None:
            return offset, size, _native_data(part.data, size), None, 0
        index = index_of(part.file, part.immutable)
        return offset, size, None, index, parse_size(part.file_offset)

    def native_layer(layer: StreamedLayer) -> _Layer:
        parts = list(map(native_part, layer.parts))
        return parse_size(layer.size), parts, layer.slot, layer.always_resident

    return list(map(native_layer, layers)), files


def _native_data(data: Any, size: int) -> int | memoryview:
    if isinstance(data, int):
        return data
    source = data if isinstance(data, Buffer) else memoryview(data)
    available = source.size if isinstance(source, Buffer) else source.nbytes
    if size > available:
        raise InvalidArgument(f"a part of {size} bytes has only {available} bytes of data")
    return source.data if isinstance(source, Buffer) else source
