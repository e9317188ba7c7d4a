"""A schema rebuilds a message from plain lists, and checks every value against the message's annotations.

It works on columns, such as the start of every chunk in a micro-batch, so that its loops run in C.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from types import NoneType, UnionType
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from pipe.transport.link import MalformedMessage, Matrix

_Message = TypeVar("_Message", bound=tuple[Any, ...])
_Column = Sequence[Any]
_Reader = Callable[[_Column], _Column]  # returns the very column if it had nothing to rebuild
_Field = tuple[frozenset[type], _Reader]  # the types that need no reading, and the reader of the others

_SCALARS: dict[Any, set[type]] = {int: {int}, float: {float, int}, bool: {bool}, str: {str}, bytes: {bytes}}
_LISTS, _DICTS = frozenset([list]), frozenset([dict])
_FEW_ROWS = 4  # so many are quicker one by one


class MessageSchema(Generic[_Message]):
    """This describes one NamedTuple, whose last fields may be matrices, or else one sequence of matrices."""

    def __init__(self, kind: type[_Message]) -> None:
        self._kind, hints = kind, get_type_hints(kind)
        self._has_sequence = Sequence[Matrix] in hints.values()
        self._matrices = list(hints.values()).count(Matrix)
        self._readers = [
            _field(hint, f"{kind.__name__}.{name}")
            for name, hint in hints.items()
            if hint not in (Matrix, Sequence[Matrix])
        ]

    def split(self, message: _Message) -> tuple[Sequence[Any], Sequence[Matrix]]:
        """Returns the fields for the header, and the matrices."""
        count = len(self._readers)
        return message[:count], message[count] if self._has_sequence else message[count:]

    def build(self, fields: list[Any], matrices: Sequence[Matrix]) -> _Message:
        """Returns the message that was split so."""
        name = self._kind.__name__
        if len(fields) != len(self._readers):
            raise MalformedMessage(f"{name} has {len(fields)} fields, not {len(self._readers)}")
        if not self._has_sequence and len(matrices) != self._matrices:
            raise MalformedMessage(f"{name} has {len(matrices)} matrices, not {self._matrices}")
        values = _read_row(self._readers, fields)
        values += [matrices] if self._has_sequence else matrices
        return tuple.__new__(self._kind, values)


def _field(hint: Any, where: str) -> _Field:
    return _scalar_types(hint), _reader(hint, where)


def _scalar_types(hint: Any) -> frozenset[type]:
    """Returns the types that satisfy an annotation as they are."""
    if isinstance(hint, UnionType):
        return _scalar_types(get_args(hint)[0]) | {NoneType}
    return frozenset(_SCALARS.get(hint, ()))


def _reader(hint: Any, where: str) -> _Reader:
    origin, parts = get_origin(hint), get_args(hint)
    if hint in _SCALARS or (origin is UnionType and parts[0] in _SCALARS):
        return partial(_check, where, _scalar_types(hint))
    if origin is UnionType and parts[1:] == (NoneType,):
        return partial(_read_optional, _reader(parts[0], where))
    if origin in (list, Sequence):
        return partial(_read_lists, where, _reader(parts[0], f"{where}[]"))
    if origin is dict:
        keys, values = (_reader(part, f"{where}[]") for part in parts)
        return partial(_check_dicts, where, keys, values)
    if origin is tuple:
        return partial(_read_tuples, where, tuple, [_field(part, f"{where}[]") for part in parts])
    assert hasattr(hint, "_fields"), f"{where} cannot cross a link"
    fields = [_field(part, f"{where}.{name}") for name, part in get_type_hints(hint).items()]
    return partial(_read_tuples, where, hint, fields)


def _check(where: str, allowed: frozenset[type], column: _Column) -> _Column:
    if not allowed.issuperset(map(type, column)):
        wrong = next(type(value) for value in column if type(value) not in allowed)
        names = " or ".join(sorted(each.__name__ for each in allowed))
        raise MalformedMessage(f"{where} is {wrong.__name__}, not {names}")
    return column


def _read_optional(read: _Reader, column: _Column) -> _Column:
    if None not in column:
        return read(column)
    present = iter(read([value for value in column if value is not None]))
    return [None if value is None else next(present) for value in column]


def _read_lists(where: str, read: _Reader, column: _Column) -> _Column:
    if len(column) == 1 and type(only := column[0]) is list:
        return column if not only or (items := read(only)) is only else [items]
    plain = list(chain.from_iterable(_check(where, _LISTS, column)))
    if not plain or (items := read(plain)) is plain:
        return column
    rest = iter(items)
    return [list(islice(rest, len(each))) for each in column]


def _check_dicts(where: str, check_keys: _Reader, check_values: _Reader, column: _Column) -> _Column:
    check_keys(list(chain.from_iterable(_check(where, _DICTS, column))))
    check_values(list(chain.from_iterable(map(dict.values, column))))
    return column


def _read_tuples(where: str, kind: type[tuple[Any, ...]], fields: list[_Field], column: _Column) -> _Column:
    if len(column) <= _FEW_ROWS:
        rows = []
        for row in column:
            if type(row) is not list or len(row) != len(fields):
                _check_rows(where, len(fields), column)
            rows.append(tuple.__new__(kind, _read_row(fields, row)))
        return rows
    _check_rows(where, len(fields), column)
    columns = [read(each) for (_, read), each in zip(fields, zip(*column, strict=True), strict=True)]
    return list(map(partial(tuple.__new__, kind), zip(*columns, strict=True)))


def _check_rows(where: str, length: int, column: _Column) -> None:
    if wrong := set(map(len, _check(where, _LISTS, column))) - {length}:
        raise MalformedMessage(f"{where} has {wrong.pop()} fields, not {length}")


def _read_row(fields: list[_Field], row: list[Any]) -> list[Any]:
    """Rebuilds the values of one row in place."""
    for index, (scalars, read) in enumerate(fields):
        if type(row[index]) not in scalars:
            (row[index],) = read((row[index],))
    return row
