"""The texts of errors, and the source's metadata. They need nothing of a C library."""

from ircomp.backend.runtime.contexts import best_variant
from ircomp.backend.runtime.language import (
    I64,
    NULL,
    U64,
    Atomic,
    Bool,
    Byte,
    Part,
    Pointer,
    Record,
    break_if,
    copy,
    counting,
    inlined,
    loop,
    of_library,
    return_if,
    return_now,
    seldom_run,
    select,
    static,
    string,
    variable,
    when,
)
from ircomp.backend.runtime.memory import allocate, free
from ircomp.backend.runtime.primitives import system
from ircomp.backend.runtime.records import OUT_OF_MEMORY, Context, Feature

#: Enough for two numbers, the words between them and the punctuation.
_ROOM_FOR_SIZES = 80


class _Kept(Record):
    """A list of the texts that have been put together."""

    following = Atomic(Pointer)
    text = Part(Pointer, 0)


@seldom_run
def length_of(text: Pointer) -> I64:
    length = variable(I64(0))
    with loop():
        break_if(text.place(Byte, length.value).value == 0)
        length.value += 1
    return length.value


@seldom_run
def are_equal(a: Pointer, b: Pointer) -> Bool:
    for n in counting(0, length_of(a) + 1):
        return_if(a.place(Byte, n).value != b.place(Byte, n).value, False)
    return Bool(1)


@seldom_run
def append(end: Pointer, text: Pointer) -> Pointer:
    """Returns the new end, where it puts no zero."""
    length = length_of(text)
    copy(end, text, length)
    return end + length


@seldom_run
def append_number(start: Pointer, number: I64) -> Pointer:
    end = variable(start)
    with when(number < 0):
        end.value = append(start, string("-"))
    magnitude = U64.of(select(number < 0, -number, number))
    power = variable(U64(1))
    with loop():
        break_if(magnitude // power.value < 10)
        power.value *= 10
    with loop():
        end.value.place(Byte).value = Byte.of(magnitude // power.value % 10) + ord("0")
        end.value += 1
        power.value //= 10
        break_if(power.value == 0)
    return end.value


@seldom_run
def message_of(status: I64) -> Pointer:
    """The library has a string for each status, one after the other."""
    message = variable(of_library("messages"))
    for _ in counting(0, status):
        message.value += length_of(message.value) + 1
    return message.value


def _missing_features() -> Pointer:
    """Fill the room at the end of the message. Threads that do so at once write the same bytes."""
    present = system().processor.features()
    end = variable(of_library("unfit.room").place(Pointer).value)
    feature = variable(Feature.given(of_library("least_features")))
    with loop():
        name, needed = feature.value.name_with_space, feature.value.needed
        break_if(name.place(Byte).value == 0)
        with when(needed & present != needed):
            end.value = append(end.value, name)
        feature.value = feature.value[1]
    return of_library("unfit")


def _kept(new: _Kept) -> Pointer:
    """A text lasts as long as the library, so an equal one from before takes its place."""
    last = variable(_Kept.given(static("kept", Pointer).address))
    with loop():
        break_if(last.value.following.replace(NULL, new, "release"))
        last.value = last.value.following.load("acquire")
        with when(are_equal(last.value.text, new.text)):
            free(new)
            return_now(last.value.text)
    return new.text


@inlined
def note_sizes(context: Context, relation: Pointer, left: I64, right: I64) -> None:
    context.relation = relation
    context.left_size = left
    context.right_size = right


@seldom_run
def context_error(context: Context) -> Pointer:
    with when(context.is_null):
        with when(best_variant() < 0):
            return_now(_missing_features())
        fault = system().open_weights()
        return_now(select(fault.is_null, message_of(OUT_OF_MEMORY), fault))
    message = message_of(I64.of(context.status))
    return_if(context.relation.is_null, message)
    new = _Kept.given(allocate(length_of(message) + _Kept.stride + _ROOM_FOR_SIZES))
    return_if(new.is_null, message)
    new.following.store(NULL)
    end = append(append(new.text, message), string(": "))
    end = append(append_number(end, context.left_size), context.relation)
    append_number(end, context.right_size).place(Byte).value = 0
    return _kept(new)


@seldom_run
def metadata(key: Pointer) -> Pointer:
    """The library has a table of keys and values in turn, which a null key ends."""
    table = of_library("metadata_table")
    row = variable(I64(0))
    with loop():
        listed = table.place(Pointer, row.value).value
        break_if(listed.is_null)
        return_if(are_equal(key, listed), table.place(Pointer, row.value + 1).value)
        row.value += 2
    return NULL
