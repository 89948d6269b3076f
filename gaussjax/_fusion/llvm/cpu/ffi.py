"""The part of XLA's C interface that kernels use, as jaxlib's `xla/ffi/api/c_api.h` names it.

A structure is declared as far as its last field that we need.
"""

import ctypes
from typing import Any

import numpy as np

from gaussjax._fusion.llvm.builder import Function
from gaussjax._fusion.llvm.values import INDEX, INT32, POINTER, Value

VERSION = 0, 3
METADATA_EXTENSION = 1
RESOURCE_EXHAUSTED = 8

_DTYPES = {ctypes.c_void_p: POINTER, ctypes.c_int64: INDEX, ctypes.c_int32: INT32}
_POINTER, _SIZE, _INT = _DTYPES


def structure(name: str, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _versioned(name: str, /, **fields: Any) -> Any:
    return structure(name, struct_size=_SIZE, extension_start=_POINTER, **fields)


Version = _versioned("Api_Version", major_version=_INT, minor_version=_INT)
Extension = structure("InternalExtension", struct_size=_SIZE, type=_INT, next=_POINTER)
Metadata = structure("Metadata", struct_size=_SIZE, api_version=Version, traits=_INT)
MetadataExtension = structure("Metadata_Extension", extension_base=Extension, metadata=_POINTER)
Buffer = _versioned("Buffer", dtype=_INT, data=_POINTER)
Array = structure("Array", dtype=_INT, size=_SIZE, data=_POINTER)
Args = _versioned("Args", size=_SIZE, types=_POINTER, args=_POINTER)
Rets = _versioned("Rets", size=_SIZE, types=_POINTER, rets=_POINTER)
Attrs = _versioned("Attrs", size=_SIZE, types=_POINTER, names=_POINTER, attrs=_POINTER)
CallFrame = _versioned(
    "CallFrame",
    api=_POINTER,
    ctx=_POINTER,
    stage=_INT,
    args=Args,
    rets=Rets,
    attrs=Attrs,
    future=_POINTER,
)

FUNCTIONS = [
    *("Error_Create", "Error_GetDetails", "Error_Destroy", "Handler_Register", "Stream_Get"),
    *("Type_Register", "InvokeContext_Get", "State_Set", "State_Get", "DeviceMemory_Allocate"),
    *("DeviceMemory_Free", "ThreadPool_Schedule", "ThreadPool_NumThreads", "Future_Create"),
    *("Future_SetAvailable", "Future_SetError"),
]
Api = _versioned(
    "Api", api_version=Version, internal_api=_POINTER, **dict.fromkeys(FUNCTIONS, _POINTER)
)
ARGUMENTS = {
    name: _versioned(f"{name}_Args", **fields)
    for name, fields in {
        "Error_Create": {"message": _POINTER, "errc": _INT},
        "Error_Destroy": {"error": _POINTER},
        "ThreadPool_Schedule": {"ctx": _POINTER, "task": _POINTER, "data": _POINTER},
        "ThreadPool_NumThreads": {"ctx": _POINTER, "num_threads": _POINTER},
        "Future_Create": {"future": _POINTER},
        "Future_SetAvailable": {"future": _POINTER},
        "Future_SetError": {"future": _POINTER, "error": _POINTER},
    }.items()
}


class Record:
    """A structure at an address, whose fields generated code reads and writes by name."""

    def __init__(self, layout: Any, address: Value) -> None:
        self._layout, self._types, self.address = layout, dict(layout._fields_), address

    def address_of(self, name: str) -> Value:
        return self.address.offset(getattr(self._layout, name).offset)

    def __getitem__(self, name: str) -> Any:
        kind, address = self._types[name], self.address_of(name)
        return address.load(_DTYPES[kind]) if kind in _DTYPES else Record(kind, address)

    def update(self, **values: Any) -> None:
        for name, value in values.items():
            dtype: np.dtype = _DTYPES[self._types[name]]
            self.address_of(name).store(self.address.code.widened(value, dtype, 1))


def call(code: Function, api: Value, name: str, **fields: Any) -> tuple[Value, Record]:
    """Call a function of XLA's. It gives an error or null, and may write to its arguments."""
    layout = ARGUMENTS[name]
    arguments = Record(layout, code.on_stack(ctypes.sizeof(layout)))
    arguments.update(struct_size=ctypes.sizeof(layout), extension_start=0, **fields)
    return code.call(Record(Api, api)[name], [arguments.address], POINTER), arguments
