"""A result of one column, straight from its packets: PyMySQL's loop costs as much as encoding."""

from collections.abc import Callable, Iterator
from struct import Struct, error

from pymysql import OperationalError
from pymysql.constants.CR import CR_SERVER_LOST
from pymysql.err import raise_mysql_exception

# A packet's length (three bytes) with its number, then the first byte that it holds.
_head = Struct("<IB").unpack
_FULL = 0xFFFFFF  # a packet of this length goes on in the next
_NULL, _END, _FAILURE = 0xFB, 0xFE, 0xFF
_LENGTH_BYTES = {0xFC: 2, 0xFD: 3, 0xFE: 8}  # after the first byte; a smaller one is the length


def values(read: Callable[[int], bytes]) -> Iterator[bytes | None]:
    """Ends only at the server's own mark, so a lost connection never passes for the last row."""
    try:
        while True:
            length, first = _head(read(5))
            length &= _FULL
            rest = read(length - 1)
            if len(rest) < length - 1:
                raise EOFError
            if first < _NULL:
                yield rest
            elif first == _NULL:
                yield None
            elif first == _FAILURE:
                raise_mysql_exception(b"\xff" + rest)
            elif first == _END and length < 9:
                return
            else:
                yield (_whole(rest, read) if length == _FULL else rest)[_LENGTH_BYTES[first] :]
    except (OSError, EOFError, error):
        raise OperationalError(CR_SERVER_LOST, "the connection was lost during a read") from None


def _whole(start: bytes, read: Callable[[int], bytes]) -> bytes:
    pieces, length = [start], _FULL
    while length == _FULL:
        length = Struct("<I").unpack(read(4))[0] & _FULL
        pieces.append(read(length))
        if len(pieces[-1]) < length:
            raise EOFError
    return b"".join(pieces)
