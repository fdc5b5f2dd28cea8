"""How the host code of a GPU kernel reaches the device: through TVM, or a program's runtime."""

from abc import ABC, abstractmethod

from tvm import tirx

from ...ir.scalars import Dim, Expr, as_expr, const
from ...runtime.native import abi
from .builder import Builder

GIVE_UP = "tse_give_up"
"""Marks where a thread finds what a hasty run takes not to happen. See `backend.gpu_code`."""

_DEVICE_ID, _DEVICE_TYPE = 9, 10  # kDLTensorDeviceId, kDLTensorDeviceType
_FFI_INTEGER, _FFI_DEVICE = 1, 6  # kTVMFFIInt, kTVMFFIDevice
_WAIT = "runtime.Device_StreamSync"


class Host(ABC):
    """What a kernel's host code asks of the device. Addresses are uint64."""

    def __init__(self, k: Builder) -> None:
        self._k = k

    @abstractmethod
    def device(self) -> list[Expr]:
        """The device's type and number, for TVM's allocator."""

    @abstractmethod
    def upload(self, address: Expr, source: Expr, size: Expr) -> None: ...

    @abstractmethod
    def download(self, target: Expr, address: Expr, size: Expr) -> None:
        """Copies bytes to the host, and waits until they are there."""

    @abstractmethod
    def is_careful(self) -> Expr:
        """Whether to wait for the outcome of each check. A hasty run takes all to pass."""

    @abstractmethod
    def give_up(self) -> None:
        """Ends a hasty run from the device, so that a careful one follows."""


class ProgramHost(Host):
    """Reaches the device through a native program's runtime."""

    def device(self) -> list[Expr]:
        return [const(abi.CUDA_DEVICE, "int32"), const(0, "int32")]

    def upload(self, address: Expr, source: Expr, size: Expr) -> None:
        self._k.run(tirx.call_extern("int32", abi.UPLOAD, address, source, size))

    def download(self, target: Expr, address: Expr, size: Expr) -> None:
        k = self._k
        k.pass_on_error(k.let(tirx.call_extern("int32", abi.DOWNLOAD, target, address, size)))

    def is_careful(self) -> Expr:
        return self._k.let(tirx.call_extern("int32", abi.IS_CAREFUL)) > 0

    def give_up(self) -> None:
        self._k.run(tirx.call_extern("void", GIVE_UP))


class VmHost(Host):
    """Reaches the device through TVM's runtime. Every run is careful."""

    def device(self) -> list[Expr]:
        # A kernel learns its device only from a tensor that TVM describes for a packed call.
        def field(number: int) -> Expr:
            value = tirx.tvm_struct_get(self._describe(const(0, "uint64"), 0), 0, number, "int32")
            return self._k.let(tirx.call_packed("vm.builtin.copy", value))

        return [field(_DEVICE_TYPE), field(_DEVICE_ID)]

    def upload(self, address: Expr, source: Expr, size: Expr) -> None:
        self._copy("From", address, source, size)

    def download(self, target: Expr, address: Expr, size: Expr) -> None:
        self._copy("To", address, target, size)

    def is_careful(self) -> Expr:
        return as_expr(True)

    def give_up(self) -> None:
        pass

    def _describe(self, address: Expr, size: Dim) -> Expr:
        """A DLTensor of `size` bytes on the device that the kernel was called for."""
        pointer = tirx.reinterpret("handle", address)
        shape = tirx.tvm_stack_make_shape(as_expr(size))
        no_strides, byte = const(0, "int32"), const(0, "uint8")
        return tirx.tvm_stack_make_array(pointer, shape, no_strides, 1, byte, const(0, "int32"))

    def _copy(self, direction: str, address: Expr, host: Expr, size: Expr) -> None:
        k = self._k
        with k.if_(size > 0):
            self._wait_for_launches()
            function = f"runtime.TVMTensorCopy{direction}Bytes"
            pointer = tirx.reinterpret("handle", host)
            k.run(tirx.call_packed(function, self._describe(address, size), pointer, size))

    def _wait_for_launches(self) -> None:
        """Waits for the current stream: TVM launches on that, and copies on the default one."""
        k, (kind, number) = self._k, self.device()
        stream = k.let(tirx.call_extern("int64", "TVMFFIEnvGetStream", kind, number))
        with k.if_(stream > 0):
            # By hand, since TIR cannot pass a device. The words are a name, a function, and then
            # the type and the value of two arguments and of the result.
            device = kind.astype("int64") + (number.astype("int64") << 32)
            name = k.text(_WAIT).astype("int64")
            values = [name, len(_WAIT), 0, _FFI_DEVICE, device, _FFI_INTEGER, stream, 0, 0]
            words = k.stack([len(values)], "int64")
            for place, value in enumerate(values):
                k.store(words, place, value)
            start = k.address(words.data)
            k.run(tirx.call_extern("int32", "TVMFFIFunctionGetGlobal", start, start + 16))
            function, count = k.let(words[2]), const(2, "int32")
            call = tirx.call_extern(
                "int32", "TVMFFIFunctionCall", function, start + 24, count, start + 56
            )
            status = k.let(call)
            k.run(tirx.call_extern("int32", "TVMFFIObjectDecRef", function))
            k.pass_on_error(status)
