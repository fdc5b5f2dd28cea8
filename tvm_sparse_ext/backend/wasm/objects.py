"""Makes a module of an object file of LLVM's.

A lone object is already a valid module whose references are all filled in. It only lacks exports,
and has its data at address 0, where the loader wants the stack.
"""

import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import Error
from ...runtime.artefact import ALIGNMENT

_CUSTOM, _IMPORT, _EXPORT, _DATA, _DATA_COUNT = 0, 2, 7, 11, 12
_SYMBOL_TABLE, _FUNCTION_NAMES = 8, 1
_FUNCTION, _DATA_SYMBOL, _SECTION_SYMBOL = 0, 1, 3
_TABLE = 1  # among imports
_UNDEFINED, _HAS_NAME = 0x10, 0x40
#: The relocations that `__memory_base` makes needless: of functions, types and globals, and of
#: addresses that are relative to it.
_SETTLED = {0: False, 6: False, 7: False, 11: True}  # and whether each has an addend
_ADDRESS_IN_DATA = 5
DESCRIPTION, DATA = "tse.description", "tse.data"
"""The names of our custom sections."""


class _Reader(io.BytesIO):
    def number(self) -> int:
        """LEB128, read as unsigned."""
        value = shift = 0
        while True:
            [byte] = self.read(1)
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                return value

    def sized(self) -> bytes:
        return self.read(self.number())

    def sections(self) -> Iterator[tuple[int, bytes]]:
        while kind := self.read(1):
            yield kind[0], self.sized()


def leb128(value: int) -> bytes:
    """An unsigned number as wasm writes it, which is also a protocol buffer's varint."""
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + leb128(value >> 7)


def _sized(data: bytes) -> bytes:
    return leb128(len(data)) + data


def _section(kind: int, body: bytes) -> bytes:
    return bytes([kind]) + _sized(body)


def _custom(name: str, body: bytes) -> bytes:
    return _section(_CUSTOM, _sized(name.encode()) + body)


def _functions(linking: _Reader) -> dict[str, int]:
    """The numbers of those that the object defines."""
    linking.number()  # its version
    table = _Reader(dict(linking.sections())[_SYMBOL_TABLE])
    functions: dict[str, int] = {}
    for _ in range(table.number()):
        kind, flags = table.number(), table.number()
        if kind == _DATA_SYMBOL:
            table.sized()
            for _ in range(0 if flags & _UNDEFINED else 3):  # its segment, offset and size
                table.number()
            continue
        number = table.number()
        if kind != _SECTION_SYMBOL and (flags & _HAS_NAME or not flags & _UNDEFINED):
            name = table.sized().decode()
            functions |= {name: number} if kind == _FUNCTION and not flags & _UNDEFINED else {}
    return functions


def _relocations(section: _Reader | None) -> Iterator[tuple[int, int]]:
    """The kind and the place of each, up to the first that is not known."""
    if section is not None:
        section.number()  # of the section that they are for
        for _ in range(section.number()):
            kind, place, _symbol = section.number(), section.number(), section.number()
            yield kind, place
            if _SETTLED.get(kind, True):
                section.number()


def _data(section: bytes, relocations: _Reader | None) -> tuple[bytes, list[int]]:
    """The segments as they lie in memory, and where they hold addresses."""
    reader, memory, pointers = _Reader(section), bytearray(), []
    places = {place: kind for kind, place in _relocations(relocations)}
    for _ in range(reader.number()):
        _flags, _constant, address, _end = (reader.number() for _ in range(4))
        content = reader.sized()
        start = reader.tell() - len(content)
        memory += bytes(address - len(memory)) + content
        pointers += [address + x - start for x in places if start <= x < reader.tell()]
    if set(places.values()) - {_ADDRESS_IN_DATA}:
        raise Error("cannot link the model for wasm: its data holds the address of a function")
    return bytes(memory), pointers


def _names(functions: Mapping[str, int]) -> bytes:
    """For profilers, which then show each kernel."""
    by_number = sorted({number: name for name, number in functions.items()}.items())
    listed = (leb128(number) + _sized(name.encode()) for number, name in by_number)
    return leb128(len(by_number)) + b"".join(listed)


def imports_of(code: bytes) -> list[str]:
    """The names of what an object needs: functions, a table, its memory and globals."""
    section, names = _Reader(dict(_Reader(code[8:]).sections())[_IMPORT]), []
    for _ in range(section.number()):
        _module, name, kind = section.sized(), section.sized(), section.number()
        for _ in range({_FUNCTION: 1, _TABLE: 3}.get(kind, 2)):  # its type
            section.number()
        names.append(name.decode())
    return names


def link(code: bytes, exports: Mapping[str, str], description: Mapping[str, Any]) -> bytes:
    """A module that exports these functions under new names. Its data is in a custom section, for
    the loader to put at `__memory_base`."""
    sections, customs = {}, {}
    for kind, body in _Reader(code[8:]).sections():
        if kind == _CUSTOM:
            reader = _Reader(body)
            customs[reader.sized().decode()] = reader
        else:
            sections[kind] = body
    if any(kind not in _SETTLED for kind, _ in _relocations(customs.get("reloc.CODE"))):
        raise Error("cannot link the model for wasm: its code holds an absolute address")
    data, pointers = _data(sections.pop(_DATA, b"\0"), customs.get("reloc.DATA"))
    sections.pop(_DATA_COUNT, None)
    functions = _functions(customs["linking"])
    listed = (_sized(new.encode()) + b"\0" + leb128(functions[own]) for new, own in exports.items())
    sections[_EXPORT] = leb128(len(exports)) + b"".join(listed)
    text = json.dumps({**description, "pointers": pointers}, separators=(",", ":"))
    module = code[:8] + b"".join(_section(kind, sections[kind]) for kind in sorted(sections))
    module += _custom("name", _section(_FUNCTION_NAMES, _names(functions)))
    module += _custom(DATA, data) + _custom(DESCRIPTION, text.encode())
    # The loader's checksum takes whole stripes. An empty section has three bytes.
    return module + _custom("", bytes(-(len(module) + 3) % ALIGNMENT))
