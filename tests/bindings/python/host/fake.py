"""The fake driver, and arrays for it. Its device memory is host memory."""

import ctypes
import json
import os

import numpy as np

probe = ctypes.CDLL(os.environ["KILN_PROBE"])
probe.last_launch.restype = ctypes.c_char_p
probe.driver_calls.restype = ctypes.c_uint64
probe.allocate.restype = probe.new_stream.restype = ctypes.c_uint64
probe.fill_later.argtypes = ctypes.c_uint64, ctypes.c_uint8, ctypes.c_size_t, ctypes.c_uint64


def last_launch():
    launch = json.loads(probe.last_launch())
    launch["params"] = [bytes.fromhex(param) for param in launch["params"]]
    return launch


def launch_count():
    return probe.driver_calls(b"cuLaunchKernel") + probe.driver_calls(b"cuLaunchKernelEx")


def aligned(shape, dtype=np.float32):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = (ctypes.c_char * size).from_address(probe.allocate(size))
    ctypes.memset(memory, 0, size)
    return np.frombuffer(memory, dtype).reshape(shape)


class Interface:
    """An array with __cuda_array_interface__, as CuPy's is."""

    def __init__(self, host, stream=None):
        self.host, self.stream = host, stream
        self.pointer = np.uint64(host.ctypes.data).tobytes()

    @property
    def __cuda_array_interface__(self):
        return {**self.host.__array_interface__, "stream": self.stream}


def array(shape, dtype=np.float32, stream=None):
    return Interface(aligned(shape, dtype), stream)


class Capsule:
    """An array with only __dlpack__: NumPy's capsule, with the device or type code changed."""

    def __init__(self, host, device=0, versioned=True, code=None):
        self.code = code
        self.host, self.device, self.versioned, self.streams = host, device, versioned, []
        self.pointer = np.uint64(host.ctypes.data).tobytes()

    def __dlpack__(self, *, stream, **newer):
        if newer and not self.versioned:
            raise TypeError("unexpected keyword")
        self.streams.append(stream)
        capsule = self.host.__dlpack__(**newer)
        pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
        pointer_of.argtypes = ctypes.py_object, ctypes.c_char_p
        pointer_of.restype = ctypes.c_uint64
        name, tensor = (b"dltensor_versioned", 32) if newer else (b"dltensor", 0)
        place = (ctypes.c_int32 * 2).from_address(pointer_of(capsule, name) + tensor + 8)
        place[:] = 2, self.device
        if self.code is not None:
            ctypes.c_uint8.from_address(pointer_of(capsule, name) + tensor + 20).value = self.code
        return capsule
