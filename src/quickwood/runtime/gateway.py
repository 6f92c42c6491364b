"""The compiled function through which Python calls every kernel.

Python sees it as a built-in function whose `self` is a plan: an array that lists the values which
one signature takes. It checks each value, lays them out in a block, calls the kernel without the
GIL, and wraps the result. That takes a few nanoseconds a value, where `ctypes` takes hundreds.

The libraries are not linked to Python. The addresses of its functions, and the offsets within its
objects, come in a table that `entries.py` fills, so one library serves every version.
"""

import numpy as np

from quickwood.runtime.arrays import Ints
from quickwood.runtime.helpers import inline
from quickwood.runtime.pointers import address_of, call_address, python_table, span_at
from quickwood.runtime.span import on_stack, view

# The table holds these functions, then the objects and offsets that follow.
FUNCTIONS = (
    "PyLong_AsLongLong", "PyFloat_AsDouble", "PyLong_FromLongLong", "PyFloat_FromDouble",
    "PyTuple_New", "PyTuple_SetItem", "Py_IncRef", "Py_DecRef",
    "PyType_IsSubtype", "PyObject_RichCompareBool", "PyEval_SaveThread", "PyEval_RestoreThread",
    "PyErr_Occurred", "PyErr_Clear", "PyErr_SetObject", "PyErr_SetString",
)  # fmt: skip
(
    _AS_INT, _AS_FLOAT, _FROM_INT, _FROM_FLOAT,
    _NEW_TUPLE, _SET_ITEM, _HOLD, _RELEASE,
    _IS_SUBTYPE, _COMPARE, _LEAVE_PYTHON, _ENTER_PYTHON,
    _HAS_ERROR, _CLEAR_ERROR, _RAISE, _RAISE_MESSAGE,
    _NONE, _FALSE, _TRUE, _NUMPY_FALSE, _NUMPY_TRUE, _NDARRAY, _MISMATCH, _INDEX_ERROR,
    _HEADER_SIZE, _TUPLE_ITEMS,
) = range(26)  # fmt: skip

# Offsets from the end of an array's object header, which are part of NumPy's binary interface.
DATA, N_DIMENSIONS, SHAPE, DTYPE, FLAGS = 0, 8, 16, 40, 48
_C_CONTIGUOUS = 1
_EQUAL = 2

# A plan is a head, then a step for each value: the arguments first, and the fields of each tuple
# side by side. A step is a code, a dtype or class, and a tuple's first step and number of fields.
# The head is the kernel's address (0 to check only), and the numbers of arguments and of steps.
HEAD, STEP = 3, 4
INT, FLOAT, BOOL, NONE, ARRAY, TUPLE = range(6)

# The block has two words for each step: a scalar, an array's start and length, or the address of a
# tuple's first field. Until its step comes, the first word holds the Python object.
MAX_STEPS = 512
_BLOCK_WORDS = 2 * MAX_STEPS

# A kernel writes the length of its tuple of results, or `BARE`, then a code and a word for each.
BARE = -1
MAX_RESULTS = 16
_RESULT_WORDS = 1 + 2 * MAX_RESULTS


@inline
def _word(address: int) -> int:
    return span_at(address, 1, np.int64)[0]


@inline
def _is_instance(python: Ints, value: int, expected: int) -> bool:
    actual = _word(value + python[_HEADER_SIZE] - 8)
    return actual == expected or call_address(python[_IS_SUBTYPE], np.int32, actual, expected) != 0


@inline
def _take_array(python: Ints, expected: int, slot: Ints) -> bool:
    if not _is_instance(python, slot[0], python[_NDARRAY]):
        return False
    array = slot[0] + python[_HEADER_SIZE]
    dtype = _word(array + DTYPE)
    if dtype != expected and call_address(python[_COMPARE], np.int32, dtype, expected, _EQUAL) != 1:
        return False
    shape, size = _word(array + SHAPE), 1
    n_left = span_at(array + N_DIMENSIONS, 1, np.int32)[0]
    while n_left > 0:
        n_left -= 1
        size *= _word(shape + 8 * n_left)
    slot[0], slot[1] = _word(array + DATA), size
    return span_at(array + FLAGS, 1, np.int32)[0] & _C_CONTIGUOUS != 0


@inline
def _take_tuple(python: Ints, step: Ints, slot: Ints, block: Ints) -> bool:
    value, fields, n_fields = slot[0], block[2 * step[2] :], step[3]
    if not _is_instance(python, value, step[1]) or _word(value + python[_HEADER_SIZE]) != n_fields:
        return False
    items = span_at(value + python[_TUPLE_ITEMS], n_fields, np.int64)
    for i in range(n_fields):
        fields[2 * i] = items[i]
    slot[0] = address_of(fields)
    return True


@inline
def _take(python: Ints, step: Ints, slot: Ints, block: Ints) -> bool:
    """Replace the object in the slot by what the kernel sees, and say whether it fits the step."""
    code, value = step[0], slot[0]
    if code == ARRAY:
        return _take_array(python, step[1], slot)
    if code == TUPLE:
        return _take_tuple(python, step, slot, block)
    if code == INT:
        slot[0] = call_address(python[_AS_INT], np.int64, value)
        return slot[0] != -1 or call_address(python[_HAS_ERROR], np.int64) == 0
    if code == FLOAT:
        number = call_address(python[_AS_FLOAT], np.float64, value)
        view(slot, np.float64)[0] = number
        return number != -1 or call_address(python[_HAS_ERROR], np.int64) == 0
    if code == BOOL:
        slot[0] = (value == python[_TRUE]) | (value == python[_NUMPY_TRUE])
        return slot[0] == 1 or value == python[_FALSE] or value == python[_NUMPY_FALSE]
    return value == python[_NONE]


@inline
def _new_object(python: Ints, result: Ints) -> int:
    if result[0] == INT:
        return call_address(python[_FROM_INT], np.int64, result[1])
    if result[0] == FLOAT:
        return call_address(python[_FROM_FLOAT], np.int64, view(result, np.float64)[1])
    constant = python[_NONE] if result[0] == NONE else python[_FALSE + result[1]]
    call_address(python[_HOLD], np.int64, constant)
    return constant


@inline
def _wrap(python: Ints, results: Ints) -> int:
    """The results as a Python object, or 0 if memory ran out."""
    if results[0] == BARE:
        return _new_object(python, results[1:])
    whole = call_address(python[_NEW_TUPLE], np.int64, results[0])
    for i in range(results[0]):
        item = _new_object(python, results[1 + 2 * i :]) if whole else 0
        if item == 0:
            call_address(python[_RELEASE], np.int64, whole)
            return 0
        call_address(python[_SET_ITEM], np.int32, whole, i, item)
    return whole


@inline
def _refuse(python: Ints, number: int) -> int:
    call_address(python[_CLEAR_ERROR], np.int64)
    detail = call_address(python[_FROM_INT], np.int64, number)
    call_address(python[_RAISE], np.int64, python[_MISMATCH], detail)
    call_address(python[_RELEASE], np.int64, detail)
    return 0


def enter(plan_array: int, arguments: int, n_arguments: int) -> int:
    """A C function in Python's METH_FASTCALL convention. It returns 0 with an exception set."""
    python = python_table()
    start = _word(plan_array + python[_HEADER_SIZE] + DATA)
    head = span_at(start, HEAD, np.int64)
    steps = span_at(start + 8 * HEAD, STEP * head[2], np.int64)
    block, results = on_stack(_BLOCK_WORDS, np.int64), on_stack(_RESULT_WORDS, np.int64)
    if n_arguments != head[1]:
        return _refuse(python, -1)
    for i in range(n_arguments):
        block[2 * i] = _word(arguments + 8 * i)
    for number in range(head[2]):
        if not _take(python, steps[STEP * number :], block[2 * number :], block):
            return _refuse(python, number)
    results[0], results[1] = BARE, NONE
    if head[0] != 0:
        thread = call_address(python[_LEAVE_PYTHON], np.int64)
        message = call_address(head[0], np.int64, address_of(block), address_of(results))
        call_address(python[_ENTER_PYTHON], np.int64, thread)
        if message != 0:  # Only a failed bounds check gives one.
            call_address(python[_RAISE_MESSAGE], np.int64, python[_INDEX_ERROR], message)
            return 0
    return _wrap(python, results)
