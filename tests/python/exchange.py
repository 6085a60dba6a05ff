"""DLPack's C exchange API through ctypes, written from dlpack.h."""

import ctypes
from ctypes import POINTER, Structure, c_char_p, c_int, c_int32, c_int64, c_void_p, py_object

import turnout as tn

CPU, METAL = 1, 8
READ_ONLY = 1
CAPSULE = b"dlpack_exchange_api"


class Version(Structure):
    _fields_ = [("major", ctypes.c_uint32), ("minor", ctypes.c_uint32)]


class DLTensor(Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


Deleter = ctypes.CFUNCTYPE(None, c_void_p)
SetError = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, c_char_p)


class Managed(Structure):
    _fields_ = [
        ("version", Version),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    ]


# A PYFUNCTYPE keeps the GIL, and raises the exception that the function leaves set.
ENTRIES = {
    "allocate": ctypes.CFUNCTYPE(c_int, POINTER(DLTensor), POINTER(c_void_p), c_void_p, SetError),
    "export": ctypes.PYFUNCTYPE(c_int, py_object, POINTER(c_void_p)),
    "to_object": ctypes.PYFUNCTYPE(c_int, c_void_p, POINTER(c_void_p)),
    "borrow": ctypes.PYFUNCTYPE(c_int, py_object, POINTER(DLTensor)),
    "stream": ctypes.PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p)),
}


class Table(Structure):
    _fields_ = [("version", Version), ("previous", c_void_p), *ENTRIES.items()]


def _python(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def table_of(tensor_type):
    pointer = _python("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
    return Table.from_address(pointer(tensor_type.__dlpack_c_exchange_api__, CAPSULE))


def capsule_of(table):
    new = _python("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
    return new(ctypes.addressof(table), CAPSULE, None)


def steal(address):
    result = ctypes.cast(address, py_object).value
    _python("Py_DecRef", None, c_void_p)(address)
    return result


def floats(shape, data=None, **fields):
    """A float32 tensor on the CPU with null strides, unless `fields` say otherwise."""
    fields = {"device_type": CPU, "code": 2, "bits": 32, "lanes": 1} | fields
    return DLTensor(data=data, ndim=len(shape), shape=(c_int64 * len(shape))(*shape), **fields)


def library_with(version=(1, 2), previous=None, **entries):
    """A tensor type that wraps a StridedView, whose table it uses but for `entries`."""
    real = table_of(tn.StridedView)
    # Results come back as StridedViews themselves.
    functions = {
        "export": lambda self, out: real.export(getattr(self, "view", self), out),
        "borrow": lambda self, out: real.borrow(getattr(self, "view", self), out),
    } | entries
    table = Table.from_buffer_copy(real)
    table.version = Version(*version)
    table.previous = previous and ctypes.addressof(previous)
    for name, function in functions.items():
        setattr(table, name, ENTRIES[name](function) if function else ENTRIES[name]())

    class Foreign:
        keeps = (table, previous)
        __dlpack_c_exchange_api__ = capsule_of(table)

        def __init__(self, tensor):
            self.view = tn.StridedView(tensor)

    return Foreign
