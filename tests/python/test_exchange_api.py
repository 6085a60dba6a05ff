"""The C exchange API, called directly: StridedView's own table, and faulty tables of others."""

import ctypes
import re
import sys
from ctypes import byref, c_int64, c_void_p

import numpy as np
import pytest

import turnout as tn
from exchange import (
    CPU,
    ENTRIES,
    METAL,
    READ_ONLY,
    Deleter,
    DLTensor,
    Managed,
    SetError,
    Table,
    Version,
    capsule_of,
    floats,
    library_with,
    steal,
    table_of,
)

TABLE = table_of(tn.StridedView)
X = np.arange(3 * 64, dtype=np.float32).reshape(3, 64)
KEPT_ALIVE = []
WEIGHT = tn.quantize(np.eye(64, dtype=np.float32), "bf16")


def allocate(prototype):
    """The status, the tensor's address, and the errors that it reported."""
    errors, out = [], c_void_p(1)
    report = SetError(lambda _, kind, message: errors.append((kind.decode(), message.decode())))
    return TABLE.allocate(prototype, byref(out), None, report), out.value, errors


def import_tensor(tensor, deleted, major=1, flags=0):
    deleter = Deleter(deleted.append) if deleted is not None else Deleter()
    managed = Managed(Version(major, 0), None, deleter, flags, tensor)
    KEPT_ALIVE.append(managed)
    out = c_void_p(1)
    try:
        assert TABLE.to_object(ctypes.addressof(managed), byref(out)) == 0
    except BufferError:
        assert out.value is None
        raise
    return steal(out)


def test_both_exports_describe_the_view():
    array = X[::-1, 1::2]
    array.flags.writeable = False
    view, borrowed, address = tn.StridedView(array), DLTensor(), c_void_p()
    references = sys.getrefcount(array)
    assert TABLE.borrow(view, borrowed) == 0
    assert TABLE.export(view, byref(address)) == 0
    managed = Managed.from_address(address.value)
    for tensor in (borrowed, managed.tensor):
        assert tensor.data + tensor.byte_offset == array.ctypes.data
        assert (tensor.shape[: tensor.ndim], tensor.strides[:2]) == ([3, 32], [-64, 2])
        assert (tensor.device_type, tensor.code, tensor.bits, tensor.lanes) == (CPU, 2, 32, 1)
    assert (managed.version.major, managed.flags) == (1, READ_ONLY)
    del view
    assert sys.getrefcount(array) == references
    managed.deleter(address)  # ctypes lets go of the GIL for it.
    assert sys.getrefcount(array) < references


@pytest.mark.parametrize(
    "wrong", [X, None, tn.StridedView.__new__(tn.StridedView)], ids=["array", "none", "unmade"]
)
def test_both_exports_refuse_what_describes_no_memory(wrong):
    address, borrowed = c_void_p(1), floats((5,), data=1)
    with pytest.raises((TypeError, BufferError), match="StridedView"):
        TABLE.export(wrong, byref(address))
    with pytest.raises((TypeError, BufferError), match="StridedView"):
        TABLE.borrow(wrong, borrowed)
    assert (address.value, borrowed.data, borrowed.ndim) == (None, None, 0)


def test_an_import_adds_the_offset_and_deletes_once():
    deleted = []
    view = import_tensor(floats((2, 64), X.ctypes.data, byte_offset=256), deleted, flags=READ_ONLY)
    assert np.array_equal(np.asarray(view), X[1:])
    assert (view.strides, view.readonly, deleted) == ((64, 1), True, [])
    del view
    assert len(deleted) == 1


def test_an_import_takes_null_data_a_null_deleter_and_zero_strides():
    assert tn.linear(import_tensor(floats((0, 64)), None), WEIGHT).shape == (0, 64)
    repeated = import_tensor(floats((4, 64), X.ctypes.data, strides=(c_int64 * 2)(0, 1)), None)
    assert np.array_equal(np.asarray(tn.linear(repeated, WEIGHT)), X[[0] * 4])


@pytest.mark.parametrize(
    ("tensor", "major", "cause"),
    [
        (floats((4,), 8, device_type=METAL), 1, "device"),
        (floats((4,), 8), 2, "DLPack 2"),
        (floats((1,) * 100, 8), 1, "100"),
        (floats((-4,), 8), 1, "-4"),
    ],
)
def test_a_refused_import_still_deletes_the_tensor(tensor, major, cause):
    deleted = []
    with pytest.raises(BufferError, match=cause):
        import_tensor(tensor, deleted, major)
    assert len(deleted) == 1


def test_the_allocator_reports_exactly_when_it_fails():
    status, address, errors = allocate(floats((3, 5)))
    assert (status, errors) == (0, [])
    out = c_void_p()
    TABLE.to_object(address, byref(out))
    view = steal(out)
    assert (view.shape, view.strides, view.dtype, view.ptr % 256) == ((3, 5), (5, 1), "float32", 0)

    for prototype, kind in [
        (floats((1 << 60,)), "MemoryError"),
        (floats((1 << 40, 1 << 40)), "(Memory|Value)Error"),
        (floats((4,), device_type=METAL), "(Value|Type)Error"),
        (floats((4,), bits=7), "TypeError"),
        (None, "ValueError"),
    ]:
        status, address, errors = allocate(prototype)
        assert (status, address, len(errors)) == (-1, None, 1)
        assert re.fullmatch(kind, errors[0][0])


def test_the_stream_is_the_default_one():
    stream = c_void_p(1)
    assert (TABLE.stream(CPU, 0, byref(stream)), stream.value) == (0, None)


def test_another_table_gives_the_result():
    for foreign in (library_with(), library_with(borrow=None)):
        assert np.array_equal(np.asarray(tn.linear(foreign(X), WEIGHT)), X)


def test_an_older_table_is_found_behind_a_newer_one():
    older = library_with()
    newer = library_with((2, 0), table_of(older), borrow=lambda *_: -1, export=lambda *_: -1)
    assert tn.StridedView(newer(X)).ptr == X.ctypes.data
    with pytest.raises(TypeError, match="must be a tensor"):
        tn.StridedView(library_with((2, 0))(X))


@pytest.mark.parametrize("entry", ["borrow", "export", "to_object"])
def test_a_failure_without_an_exception_gets_one(entry):
    foreign = library_with(**{entry: lambda *_: -1})
    with pytest.raises(BufferError, match="without giving a reason"):
        tn.linear(foreign(X), WEIGHT, out=foreign(X.copy()) if entry == "export" else None)


@pytest.mark.parametrize("entry", ["borrow", "export"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, LookupError])
def test_an_entrys_exception_passes_unchanged(entry, error):
    # A ctypes callback cannot raise. This C function gives -1 if `__bool__` does.
    table = Table.from_buffer_copy(TABLE)
    setattr(table, entry, ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ENTRIES[entry]))

    class Failing:
        __dlpack_c_exchange_api__ = capsule_of(table)

        def __bool__(self):
            raise error("from the producer")

    with pytest.raises(error, match="from the producer"):
        tn.linear(Failing(), WEIGHT) if entry == "borrow" else tn.StridedView(Failing())


@pytest.mark.parametrize(
    ("kind", "error"), [(b"MemoryError", MemoryError), (b"Odd", RuntimeError), (None, RuntimeError)]
)
def test_a_failing_allocator_is_reported(kind, error):
    def fail(_prototype, _out, context, set_error):
        if kind:
            set_error(context, kind, b"the pool is empty")
        return -1

    with pytest.raises(error, match="the pool is empty" if kind else "no reason"):
        tn.linear(library_with(allocate=fail)(X), WEIGHT)


def test_a_read_only_out_is_refused_though_a_borrowed_tensor_has_no_flag():
    out = np.zeros_like(X)
    out.flags.writeable = False
    for wrap in (library_with(), tn.StridedView, lambda array: array):
        with pytest.raises(ValueError, match="out is read-only"):
            tn.linear(X, WEIGHT, out=wrap(out))
    assert not out.any()
