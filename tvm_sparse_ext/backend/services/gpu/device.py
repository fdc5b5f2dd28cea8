"""Puts a model's kernels and weights on a device, and takes them off again."""

from ctypes import c_int32, sizeof

from ....errors import NO_CUDA_DEVICE, NO_CUDA_DRIVER, OLD_CUDA_DRIVER
from ....ir.scalars import Expr, any_of, equal, maximum
from ....runtime.artefact import ALIGNMENT
from ....runtime.native.abi import GPU_VERSION, Status, Word
from ...code import At, Code, Routine
from ..errors import refuse
from ..records import Gpu, Model
from . import driver, results


def _padded(size: Expr) -> Expr:
    return (size + (ALIGNMENT - 1)) & -ALIGNMENT


@Routine
def _fill(c: Code, gpu: At[Gpu]) -> None:
    """Uploads the kernels, and the weights that have no address yet. Gives the driver's error."""

    def call(name: str, *arguments: object) -> None:
        error = driver.call(c, name, *arguments)
        c.give_if(error, error)

    description, made = gpu.description, c.new(Word)
    with c.if_(c.read(description.device_code, "uint8")):  # a model may have no kernels
        call("cuModuleLoadData", made, description.device_code)
        gpu.module = made[0]
    size = c.cell(0)
    with c.loop(0, description.weight_count) as i, c.unless(gpu.weights[i]):
        size.add(_padded(description.weight_sizes[i]))
    call("cuMemAlloc", made, maximum(size.get(), ALIGNMENT))
    gpu.weight_memory, place = made[0], c.cell(made[0])
    with c.loop(0, description.weight_count) as i, c.unless(gpu.weights[i]):
        gpu.weights[i] = place.get()
        place.add(_padded(description.weight_sizes[i]))
        with c.if_(description.weight_sizes[i]):
            call(
                "cuMemcpyHtoDAsync",
                gpu.weights[i],
                gpu.host_weights[i],
                description.weight_sizes[i],
                0,
            )
    call("cuStreamSynchronize", 0)


@Routine
def leave_device(c: Code, model: At[Model]) -> None:
    gpu = model.gpu
    c.give_unless(gpu)
    results.discard_spares(c)
    with driver.on_device(c, gpu.context):
        for name, handle in (("cuMemFree", gpu.weight_memory), ("cuModuleUnload", gpu.module)):
            with c.if_(handle):
                driver.call(c, name, handle)
    c.invoke("free", gpu)
    model.gpu = 0


@Routine
def _find_context(c: Code, number: Expr, toolkit: Expr, context: At[Word], error: At[Word]) -> None:
    """Writes the device's primary context, which other libraries use too, and gives a status. Like
    them we never release it."""
    with c.unless(driver.load(c)):
        refuse(c, error, Status.FAILED, NO_CUDA_DRIVER, c.invoke("dlerror"))
    version, count, device = (c.new(c_int32) for _ in range(3))
    driver.call(c, "cuDriverGetVersion", version)
    with c.if_(version[0] // 1000 < toolkit // 1000):
        releases = version[0] // 1000, version[0] % 1000 // 10, toolkit // 1000
        refuse(c, error, Status.FAILED, OLD_CUDA_DRIVER, *releases)

    def call(name: str, *arguments: object) -> None:
        failed = driver.call(c, name, *arguments)
        with c.if_(failed):
            refuse(c, error, Status.FAILED, NO_CUDA_DEVICE, number, driver.describe(c, failed))

    call("cuInit", 0)
    call("cuDeviceGetCount", count)
    with c.if_(any_of(number < 0, number >= count[0])):
        refuse(c, error, Status.FAILED, NO_CUDA_DEVICE, number, "there are not so many")
    call("cuDeviceGet", device, number)
    call("cuDevicePrimaryCtxRetain", context, device[0])


@Routine
def use_device(c: Code, model: At[Model], number: Expr, error: At[Word]) -> None:
    """Puts the model on a device, and gives a status. A model for a CPU needs nothing."""
    c.give(share_device(c, model, number, 0, error))


@Routine
def share_device(
    c: Code, model: At[Model], number: Expr, addresses: At[Word], error: At[Word]
) -> None:
    """Does what `use_device` does, with weights that may be on the device already. `addresses`,
    unless null, says where each is, or has 0 for it and is then told."""
    c.give_unless(equal(model.description.version, GPU_VERSION))
    gpu = At(c, Gpu, c.invoke("calloc", sizeof(Gpu) + 8 * model.description.weight_count, 1))
    with c.unless(gpu):
        refuse(c, error, Status.FAILED, "cannot load the model: %m")
    gpu.number, gpu.description = number, model.description
    gpu.weights, gpu.host_weights = gpu.pointer + sizeof(Gpu), model.weights
    status = _find_context(c, number, gpu.description.toolkit, gpu.field("context"), error)
    with c.if_(status):
        c.invoke("free", gpu)
        c.give(status)
    model.gpu, size = gpu, 8 * model.description.weight_count
    with c.if_(addresses):
        c.invoke("memcpy", gpu.weights, addresses, size)
    with driver.on_device(c, gpu.context):
        failed = _fill(c, gpu)
    with c.if_(failed):
        leave_device(c, model)
        message = "cannot load the model onto CUDA device %ld: %s"
        refuse(c, error, Status.FAILED, message, number, driver.describe(c, failed))
    with c.if_(addresses):
        c.invoke("memcpy", addresses, gpu.weights, size)
