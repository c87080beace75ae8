"""oarlock_device.h, version 1.0, in ctypes."""

from __future__ import annotations

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

OK, UNSUPPORTED, OUT_OF_MEMORY, FAILED = range(4)
STATUS_NAMES = dict(enumerate(("OK", "UNSUPPORTED", "OUT_OF_MEMORY", "FAILED")))
USES_HOST_MEMORY, IS_NUMBERED = 1, 2
ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, SEND_RECEIVE = range(4)


def _struct(title: str, /, **fields: Any) -> Any:
    return type(title, (Structure,), {"_fields_": list(fields.items())})


def _fallible(*parameters: Any) -> Any:
    """It returns a status, and its last parameter is the error."""
    return CFUNCTYPE(c_int, *parameters, c_void_p)


_P = c_void_p
DeviceError = c_char * 512
UniqueId = c_char * 128
Options = _struct("Options", struct_size=c_size_t, threads=c_int32, index=c_int32)
Code = _struct(
    "Code",
    struct_size=c_size_t,
    architecture=c_char_p,
    features=POINTER(c_char_p),
    feature_count=c_size_t,
    data=_P,
    size=c_size_t,
    symbols=POINTER(c_char_p),
    symbol_count=c_size_t,
)
Buffer = _struct("Buffer", memory=_P, offset=c_size_t, size=c_size_t)
Launch = _struct(
    "Launch",
    struct_size=c_size_t,
    program=_P,
    kernel=c_size_t,
    buffers=POINTER(Buffer),
    buffer_count=c_size_t,
    scalars=POINTER(c_int64),
    scalar_count=c_size_t,
    work=c_int64,
    grain=c_int64,
    scratch_bytes=c_size_t,
)
Fault = _struct("Fault", code=c_int64, value=c_int64, bound=c_int64)
Extension = _struct("Extension", struct_size=c_size_t, type=c_uint32, next=_P)
Timing = _struct("Timing", extension=Extension, timed_launch=_fallible(_P, _P, _P))
StridedCopy = _struct(
    "StridedCopy",
    struct_size=c_size_t,
    source=_P,
    destination=_P,
    element_bytes=c_size_t,
    rank=c_size_t,
    shape=POINTER(c_int64),
    source_strides=POINTER(c_int64),
    destination_strides=POINTER(c_int64),
)
Borrowing = _struct(
    "Borrowing",
    extension=Extension,
    alignment=c_size_t,
    borrow=_fallible(_P, _P, c_size_t),
    copy_strided=_fallible(_P, _P),
)
Transfer = _struct("Transfer", peer=c_int32, is_send=c_bool, buffer=Buffer)
Collective = _struct(
    "Collective",
    struct_size=c_size_t,
    communicator=_P,
    kind=c_int,
    ticket=c_size_t,
    source=Buffer,
    destination=Buffer,
    dtype=c_char_p,
    combiner=c_char_p,
    transfers=POINTER(Transfer),
    transfer_count=c_size_t,
)
Collectives = _struct(
    "Collectives",
    extension=Extension,
    prepare=_fallible(_P),
    get_unique_id=_fallible(_P, _P),
    create_communicator=_fallible(_P, _P, c_int32, c_int32, _P),
    check_communicator=_fallible(_P),
    abort_communicator=CFUNCTYPE(None, _P),
    destroy_communicator=CFUNCTYPE(None, _P),
    can_reduce=CFUNCTYPE(c_bool, c_char_p, c_char_p),
    submit=_fallible(_P, _P),
    wait=_fallible(_P, c_size_t),
    query=_fallible(_P, _P),
)
Api = _struct(
    "Api",
    struct_size=c_size_t,
    abi_major=c_uint32,
    abi_minor=c_uint32,
    extensions=_P,
    name=c_char_p,
    flags=c_uint64,
    open=_fallible(_P, _P),
    close=CFUNCTYPE(None, _P),
    load_program=_fallible(_P, _P, _P),
    unload_program=CFUNCTYPE(None, _P, _P),
    allocate=_fallible(_P, c_size_t, _P),
    deallocate=CFUNCTYPE(None, _P, _P),
    create_queue=_fallible(_P, _P),
    destroy_queue=CFUNCTYPE(None, _P),
    launch=_fallible(_P, _P),
    copy=_fallible(_P, _P, _P),
    upload=_fallible(_P, _P, _P),
    download=_fallible(_P, _P, _P),
    synchronize=_fallible(_P, _P),
)

# Each one's type and table.
EXTENSIONS = {"timing": (1, Timing), "borrowing": (2, Borrowing), "collectives": (3, Collectives)}
