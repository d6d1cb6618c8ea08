"""Stand-ins for the meshes of Playground's Go1 robot, so that its tasks need no download.

The meshes are only drawn. Masses and collision shapes are in Playground's own XML, so the physics
is that of the real task.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

_CORNERS = 0.01 * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
_FACES = [[0, 1, 2], [0, 3, 1], [0, 2, 3], [1, 3, 2]]  # anticlockwise, from outside
_STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])


def _tetrahedron() -> bytes:
    """Return a binary STL file: a header of 80 bytes, the number of triangles, and each of them."""
    triangles = np.zeros(len(_FACES), _STL_TRIANGLE)
    triangles["corners"] = _CORNERS[_FACES]
    return bytes(80) + len(triangles).to_bytes(4, "little") + triangles.tobytes()


@contextmanager
def stand_in_meshes() -> Iterator[None]:
    """Return a context in which Playground builds Go1 with a small tetrahedron for each mesh."""
    from mujoco_playground._src import mjx_env
    from mujoco_playground._src.locomotion.go1 import base, go1_constants

    folder = go1_constants.ROOT_PATH / "xmls"
    files = [*folder.glob("*.xml"), *(folder / "assets").glob("*.png")]
    assets = {file.name: file.read_bytes() for file in files}
    names = re.findall(rb"(\w+\.stl)", b"".join(assets.values()))
    assets |= {name.decode(): _tetrahedron() for name in names}
    with (
        patch.object(base, "get_assets", assets.copy),
        patch.object(mjx_env, "ensure_menagerie_exists"),
    ):
        yield
