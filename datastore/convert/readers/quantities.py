"""Tells vectors from scalars by the names that the field gives them."""

import re
from collections import defaultdict
from collections.abc import Sequence

from datastore.format.metadata import Channel, Role

_VELOCITY = re.compile(r"[uv]|uv|uvw|vel|velocity|velocities|velocity_?field", re.IGNORECASE)
_VORTICITY = re.compile(r"vorticity|vort|omega|rot|curl|zeta", re.IGNORECASE)
_MAGNETIC = re.compile(r"b|magnetic|magnetic_?field", re.IGNORECASE)
_OTHER_VECTOR = re.compile(r"momentum|force|forcing|current|displacement|vector_?potential", re.IGNORECASE)
#: `ux`, `B_y`, `Velocity_Z`, `u1`; and `x_velocity`.
_ENDS_IN_AXIS = re.compile(r"(?P<stem>.+?)[_.-]?(?P<axis>[xyz123])", re.IGNORECASE)
_STARTS_WITH_AXIS = re.compile(r"(?P<axis>[xyz])[_.-](?P<stem>.+)", re.IGNORECASE)
#: `u`, `v` and `w`, also as in `uvel`, `u_velocity`, `u10` and `uo`.
_LETTERED = re.compile(r"(?P<axis>[uvw])(?P<stem>|o|a|\d\d+|[_-]?(?:vel|velocity|wind))", re.IGNORECASE)


def vector_role(name: str) -> Role:
    """`axial` for vorticity and magnetic fields, which a reflection flips the other way; `vector` for any other."""
    return "axial" if _VORTICITY.fullmatch(name) or _MAGNETIC.fullmatch(name) else "vector"


def _is_vector(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_VELOCITY, _VORTICITY, _MAGNETIC, _OTHER_VECTOR))


def component_names(name: str, count: int, letters: str, dims: int) -> list[str]:
    """Names for a variable's components. `letters` are the source's names for the store's x, y and z."""
    if count == 1:
        return [name]
    if not _is_vector(name) or count not in (dims, 3):
        return [f"{name}_{index}" for index in range(count)]
    axes = sorted(letters[:count])
    if _VELOCITY.fullmatch(name):
        return ["uvw"["xyz".index(axis)] for axis in axes]
    return [f"{name}_{axis}" for axis in axes]


def _as_component(name: str) -> tuple[str, str] | None:
    """The vector that a name may be a component of, and along which of the source's axes."""
    if match := _LETTERED.fullmatch(name):
        return "velocity" + match["stem"].removeprefix("_velocity"), "xyz"["uvw".index(match["axis"].lower())]
    match = _STARTS_WITH_AXIS.fullmatch(name) or _ENDS_IN_AXIS.fullmatch(name)
    if not match or (match["axis"].isdigit() and not _is_vector(match["stem"])):
        return None
    stem = "velocity" if _VELOCITY.fullmatch(match["stem"]) else match["stem"]
    return stem, "xyz"["xyz123".index(match["axis"].lower()) % 3]


def with_roles(channels: Sequence[Channel], letters: str, dims: int) -> list[Channel]:
    """The channels, with those that their names show to be a vector's components, or vorticity, marked so."""
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    found = list(channels)
    names = {channel.name for channel in channels}
    for index, channel in enumerate(channels):
        if channel.role != "scalar":
            continue
        if dims == 2 and _VORTICITY.fullmatch(channel.name):
            found[index] = channel.model_copy(update={"role": "axial", "group": "vorticity", "axis": "z"})
        # `u_1` beside `u_0` is a numbered component, of which nothing is known.
        elif (component := _as_component(channel.name)) and channel.name[:-1] + "0" not in names - {channel.name}:
            groups[component[0]].setdefault(component[1], index)
    for group, members in groups.items():
        # A lone `u` or `flux` may be anything, but `omega_z` is a vorticity.
        if len(members) > 1 or vector_role(group) == "axial":
            for letter, index in members.items():
                described = {"role": vector_role(group), "group": group, "axis": "xyz"[letters.index(letter)]}
                found[index] = channels[index].model_copy(update=described)
    return found


def usual_order(channels: Sequence[Channel]) -> list[int]:
    """Positions that put the velocity first and other vectors next, each from x to z, and keep the rest in order."""

    def rank(index: int) -> tuple[bool, bool, str, str]:
        channel = channels[index]
        return channel.group is None, channel.group != "velocity", channel.group or "", channel.axis

    return sorted(range(len(channels)), key=rank)
