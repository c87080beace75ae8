"""The table of names in docs/functions.md."""

import re
from pathlib import Path

import oarlock

PAGE = (Path(__file__).parents[2] / "docs/functions.md").read_text()


def test_the_table_has_every_name():
    rows = dict(
        re.findall(r"^\| ([\w ]+) \| (.*) \|$", PAGE.partition("## Names")[2], re.MULTILINE)
    )
    assert all(
        hasattr(oarlock.Tensor, name) for name in re.findall(r"`(\w+)`", rows.pop("Members"))[:-1]
    )
    kinds = list(rows)[1 : list(rows).index("Initializers") + 1]
    listed = {name for kind in kinds for name in re.findall(r"`(\w+)`", rows[kind])}
    assert listed == {"fft", "seed"}.union(*oarlock._FUNCTIONS.values())
