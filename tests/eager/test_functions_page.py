"""docs/functions.md."""

import re
from pathlib import Path

import pytest

import oarlock

PAGE = (Path(__file__).parents[2] / "docs/functions.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_the_examples_of_oarlocks_functions_run():
    exec("\n".join(example for example in EXAMPLES if "torch" not in example), {})


@pytest.mark.slow
def test_the_example_of_torch_compile_runs():
    (example,) = (example for example in EXAMPLES if "torch" in example)
    exec(example, {})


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
