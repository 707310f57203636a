"""`StandIn`: a subclass that a part of a policy is turned into, so that a graph can hold it."""

from typing import Any


class StandIn:
    """The first base is the class that the subclass stands for.

    A copy or a pickle has that class again, so it opens without this package.
    """

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (type(self).__bases__[0],), self.__getstate__()
