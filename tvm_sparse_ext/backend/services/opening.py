"""`tse_open`: reads an artefact's folder with libc alone, and makes the checks that Python does.

It needs a few entries of the manifest, and finds them by their keys instead of parsing JSON.
"""

import mmap
from ctypes import Structure, c_uint8, sizeof
from typing import Any

from ...ir.scalars import Expr, all_of, any_of, equal
from ...ir.targets import target_architecture
from ...runtime import artefact, host
from ...runtime.native.abi import Status, Word, fields
from ..code import At, Code, Routine
from .blocks import map_memory
from .checksum import xxh64
from .errors import refuse
from .gpu.device import use_device
from .libc import formatted, open_file, same_text
from .models import adopt, close
from .records import Model

NO_VERIFY, _DEVICE_SHIFT = 1, 32
_NAME_BYTES, _SEEK_END = 64, 2


class _File(Structure):
    """A file in mapped memory."""

    _fields_ = fields("data", "size", "mapped")


def _invalid(c: Code, error: At[Word], template: str, *arguments: Any) -> None:
    refuse(c, error, Status.INVALID_MODEL, template, *arguments)


def _unmap(c: Code, file: At[_File]) -> None:
    with c.if_(file.data):
        c.invoke("munmap", file.data, file.mapped)


@Routine
def _read_file(c: Code, folder: Expr, name: Expr, file: At[_File]) -> None:
    """Reads a small file, with a NUL after it, or maps a large one. Says whether it could."""
    stream = open_file(c, folder, name)
    c.invoke("fseek", stream, 0, _SEEK_END)
    file.size = file.mapped = size = c.invoke("ftell", stream)
    c.invoke("rewind", stream)
    with c.if_(size > artefact.READ_BYTES):
        descriptor = c.invoke("fileno", stream, result="int32")
        address = c.invoke("mmap", 0, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        with c.unless(equal(address, -1)):
            file.data = address
    with c.else_():
        file.data, file.mapped = map_memory(c, size + 1), size + 1
        with c.if_(file.data):
            file.size = c.invoke("fread", file.data, 1, size, stream)
    c.invoke("fclose", stream)
    c.give(file.data)


def _scan(c: Code, manifest: Expr, key: str, template: str, *places: Any) -> Expr:
    """Whether the value of the key is as the template says."""
    count, found = c.cell(0), c.cell(c.invoke("strstr", manifest, f'"{key}"'))
    # An input's name may be the same word, but is never followed by a colon.
    with c.repeat(lambda: all_of(found.get() > 0, count.get() < len(places))):
        count.set(c.invoke("sscanf", found.get(), f'"{key}" : {template}', *places, result="int32"))
        found.set(c.invoke("strstr", found.get() + 1, f'"{key}"'))
    return equal(count.get(), len(places))


@Routine
def _processor_flags(c: Code) -> None:
    """Linux's list of the processor's features, each between spaces, or null."""
    file = c.invoke("fopen", "/proc/cpuinfo", "re")
    c.give_unless(file)
    line, size, flags = c.new(Word), c.new(Word), c.cell(0)
    with c.repeat(lambda: c.invoke("getline", line, size, file) > 0):
        starts = (equal(c.invoke("strstr", line[0], key), line[0]) for key in host.FLAG_LINES)
        with c.if_(any_of(*starts)):
            c.write(line[0] + c.invoke("strcspn", line[0], "\n"), ord(" "), "uint8")
            flags.set(c.invoke("strdup", line[0]))
            c.leave_loop()
    c.invoke("free", line[0])
    c.invoke("fclose", file)
    c.give(flags.get())


@Routine
def _missing_feature(c: Code, features: Expr) -> None:
    """The name of a feature in the manifest's list that this processor lacks, or null."""
    flags, missing = _processor_flags(c), c.cell(0)
    c.give_unless(flags)
    end = features + c.invoke("strcspn", features, "]")
    for name, flag in host.FLAGS.items():
        listed = c.invoke("strstr", features, f'"{name}"')
        with c.if_(all_of(listed > 0, listed < end)):
            with c.unless(c.invoke("strstr", flags, f" {flag} ")):
                missing.set(c.word(name))
    c.invoke("free", flags)
    c.give(missing.get())


@Routine
def _check_manifest(c: Code, folder: Expr, manifest: Expr, error: At[Word]) -> None:
    name, version = c.new(c_uint8, _NAME_BYTES), c.new(Word)
    has_format = _scan(c, manifest, "format", '"%63[^"]', name)
    with c.unless(all_of(has_format, same_text(c, name, artefact.FORMAT))):
        _invalid(c, error, "%s is not a compiled model: its manifest is another kind", folder)
    _scan(c, manifest, "format_version", "%ld", version)
    with c.if_(version[0] > artefact.FORMAT_VERSION):
        message = "%s has format version %ld; use the libtvm_sparse.so that came with it"
        _invalid(c, error, message, folder, version[0])
    with c.unless(_scan(c, manifest, "runtime", "%1[{]", name)):
        _invalid(c, error, "%s runs only on TVM's VM, from Python", folder)
    for key, own in (("system", "linux"), ("architecture", target_architecture())):
        with c.unless(_scan(c, manifest, key, '"%63[a-z0-9_]', name)):
            _invalid(c, error, f"%s is damaged: its manifest has no {key}", folder)
        with c.unless(same_text(c, name, own)):
            message = f"the model was compiled for %s, and this machine is {own}; compile it again"
            _invalid(c, error, message, name)
    features = c.invoke("strstr", manifest, '"cpu_features"')
    with c.unless(features):
        _invalid(c, error, "%s is damaged: its manifest has no cpu_features", folder)
    missing = _missing_feature(c, features)
    with c.if_(missing):
        message = "the model was compiled for a CPU with %s, which this one lacks; compile it again"
        _invalid(c, error, message, missing)


def _read_entry(
    c: Code, folder: Expr, manifest: Expr, key: str, verify: Any, file: At[_File], error: At[Word]
) -> None:
    size, name, digest = c.new(Word), c.new(c_uint8, _NAME_BYTES), c.new(Word)
    template = '{ "bytes" : %ld , "file" : "%63[a-z0-9.-]" , "xxh64" : "%lx'
    with c.unless(_scan(c, manifest, key, template, size, name, digest)):
        _invalid(c, error, f"%s is damaged: its manifest has no proper entry for the {key}", folder)
    with c.unless(_read_file(c, folder, name, file)):
        _invalid(c, error, "%s is damaged: cannot read %s: %m", folder, name)
    with c.unless(equal(file.size, size[0])):
        _invalid(
            c, error, "%s is damaged: %s has %ld bytes, not %ld", folder, name, file.size, size[0]
        )
    with c.if_(verify), c.unless(equal(xxh64(c, file.data, file.size), digest[0])):
        _invalid(c, error, "%s is damaged: %s does not match its checksum", folder, name)


@Routine
def _entries_of(c: Code, manifest: Expr, signature: Expr) -> None:
    """Where the manifest starts on the signature of this name, or on its first if that is null."""
    c.give_unless(signature, manifest)
    pattern = c.cell(formatted(c, "%s", '"key_in_hex": "'))

    def append(template: str, value: Expr) -> None:
        c.give_unless(pattern.get())
        longer = formatted(c, template, pattern.get(), value)
        c.invoke("free", pattern.get())
        pattern.set(longer)

    with c.loop(0, c.invoke("strlen", signature)) as i:
        append("%s%02x", c.read(signature + i, "uint8"))
    append("%s%c", ord('"'))
    c.give_unless(pattern.get())
    found = c.invoke("strstr", manifest, pattern.get())
    c.invoke("free", pattern.get())
    c.give(found)


class _Files(Structure):
    _fields_ = fields(manifest=_File, library=_File, weights=_File, later_manifest=_File)


@Routine
def _open_files(
    c: Code,
    folder: Expr,
    signature: Expr,
    threads: Expr,
    flags: Expr,
    files: At[_Files],
    made: At[Word],
    error: At[Word],
) -> None:
    with c.unless(_read_file(c, folder, artefact.MANIFEST, files.manifest)):
        message = f"%s is not a compiled model: cannot read its {artefact.MANIFEST} (%m)"
        _invalid(c, error, message, folder)
    with c.if_(files.manifest.size > artefact.READ_BYTES):
        _invalid(c, error, "%s is not a compiled model: its manifest is another kind", folder)
    manifest, library, weights = files.manifest.data, files.library, files.weights
    status = _check_manifest(c, folder, manifest, error)
    c.give_if(status, status)
    entries = _entries_of(c, manifest, signature)
    with c.unless(entries):
        _invalid(c, error, "%s has no signature '%s'", folder, signature)
    _read_entry(c, folder, entries, "library", True, library, error)
    _read_entry(c, folder, manifest, "weights", equal(flags & NO_VERIFY, 0), weights, error)
    adopted = c.new(Word)
    status = adopt(c, library.data, library.size, 0, threads, adopted, error)
    c.give_if(status, status)
    model = At(c, Model, adopted[0])
    description = model.description
    with c.if_(weights.size >= description.weight_bytes):
        model.weights = c.invoke("calloc", description.weight_count + 1, sizeof(Word))
    with c.unless(model.weights):
        close(c, model)
        _invalid(c, error, "%s is damaged: the weights are not those of its library", folder)
    with c.loop(0, description.weight_count) as i:
        model.weights[i] = weights.data + description.weight_offsets[i]
    model.weight_memory, model.weight_memory_bytes, weights.data = weights.data, weights.mapped, 0
    status = use_device(c, model, flags >> _DEVICE_SHIFT, error)
    with c.if_(status):
        close(c, model)
        c.give(status)
    made[0] = model


@Routine
def open(
    c: Code, folder: Expr, threads: Expr, flags: Expr, made: At[Word], error: At[Word]
) -> None:
    c.give(open_signature(c, folder, 0, threads, flags, made, error))


@Routine
def open_signature(
    c: Code,
    folder: Expr,
    signature: Expr,
    threads: Expr,
    flags: Expr,
    made: At[Word],
    error: At[Word],
) -> None:
    with c.repeat():
        made[0], files = 0, c.new(_Files)
        with c.if_(error):
            error[0] = 0
        status = _open_files(c, folder, signature, threads, flags, files, made, error)
        was_replaced = c.cell(False)
        with c.if_(all_of(status > 0, files.manifest.data > 0)):
            with c.if_(_read_file(c, folder, artefact.MANIFEST, files.later_manifest)):
                with c.if_(files.manifest.size + files.later_manifest.size <= artefact.READ_BYTES):
                    was_replaced.set(~same_text(c, files.manifest.data, files.later_manifest.data))
        for name, *_ in _Files._fields_:
            _unmap(c, getattr(files, name))
        c.give_unless(was_replaced.get(), status)  # else a save has overtaken it
        with c.if_(error):
            c.invoke("free", error[0])
