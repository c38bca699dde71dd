"""Names from a user's data, made fit for files and variables."""

import re
from collections.abc import Iterable


class Names:
    """Hands out distinct names, none of them among `reserved`."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)

    def take(self, wanted: str) -> str:
        """`wanted` with `_` for anything but letters, digits and `.+-`, and with more at its end if that is taken."""
        name = re.sub(r"^\W|[^\w.+-]", "_", wanted) or "_"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
