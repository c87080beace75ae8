"""The counts of a run, and what makes it fail."""

import collections
import json
import re
from dataclasses import dataclass
from pathlib import Path

from opinfo import core
from opinfo.batches import CRASHED, INVALID, MATCHED, REFUSED, WRONG
from opinfo.comparison import GRADES
from opinfo.samples import DIRECT, DTYPES

# For each entry, how many of its samples match, and how many are refused for each cause.
_RECORD = Path(__file__).with_name("record.json")
# Shares of the core operators, and of one operator's samples.
_MOST_FAILING, _MOST_REFUSED = 0.1, 0.1
# Results outside the tolerance, each with its reason. They count as wrong, and fail no run.
_KNOWN_GAPS = dict.fromkeys(
    [("nn.functional.multi_head_attention_forward", "f32", number) for number in (126, 174)],
    "a softmax of large scores magnifies their rounding, which depends on the order of the sums",
)


@dataclass(frozen=True)
class Row:
    entry: str
    group: str
    number: int
    arguments: str
    # The core operators that it counts for.
    owners: list[str]
    outcome: str
    detail: str

    def __str__(self):
        return f"{self.entry} {self.group} #{self.number} {self.arguments:.300}\n  {self.detail}"

    @property
    def cause(self):
        """A refusal without its sizes, its line and its op, whose name varies with the batch."""
        general = re.sub(r"^aten\.\w+ | at \S+:\d+|^.*\(samples.py:\d+\): ", "", self.detail)
        return re.sub(r"-?\b\d+\b(, -?\d+)*", "N", general)[:160]


def _records(rows):
    records = {row.entry: {MATCHED: 0, REFUSED: collections.Counter()} for row in rows}
    for row in rows:
        records[row.entry][MATCHED] += row.outcome == MATCHED
        if row.outcome == REFUSED:
            records[row.entry][REFUSED][row.cause] += 1
    return records


def write_record(rows):
    """Replaces the records of the entries that were run. Direct calls come from many entries."""
    records = {**json.loads(_RECORD.read_text()), **_records(_of_entries(rows))}
    lines = (f"  {json.dumps(entry)}: {json.dumps(records[entry])}" for entry in sorted(records))
    _RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _of_entries(rows):
    return [row for row in rows if row.group != DIRECT]


def problems(rows, has_whole_entries, is_complete):
    recorded = json.loads(_RECORD.read_text())
    for row in rows:
        is_known = (row.entry, row.group, row.number) in _KNOWN_GAPS
        if row.outcome == CRASHED or (row.outcome == WRONG and not is_known):
            yield f"{row.outcome}: {row}"
        elif row.outcome == REFUSED and not _may_be_refused(row, recorded):
            yield f"refused for a cause that is not on record: {row}"
    for entry, found in _records(_of_entries(rows)).items() if has_whole_entries else ():
        if found != recorded.get(entry):
            yield f"{entry} is not as on record: {json.dumps(found)}"
    if is_complete and len(_failing_operators(rows)) > _MOST_FAILING * len(core.operators()):
        yield f"more than {_MOST_FAILING:.0%} of the core operators fail"


def _may_be_refused(row, recorded):
    if row.group == DIRECT:
        return row.entry in core.GAPS and core.GAPS[row.entry] in row.detail
    return row.cause in recorded.get(row.entry, {}).get(REFUSED, ())


def _failing_operators(rows):
    """One passes if a direct call matches, no sample is wrong, and at most a tenth are refused."""
    tied = {name: [] for name in core.operators()}
    for row in rows:
        for name in row.owners if row.outcome != INVALID else ():
            tied[name].append(row)
    failing = {}
    for name, own in tied.items():
        count = collections.Counter(row.outcome for row in own)
        is_reached = any((row.group, row.outcome) == (DIRECT, MATCHED) for row in own)
        is_sound = not (count[WRONG] or count[CRASHED])
        if not (is_reached and is_sound and count[REFUSED] <= _MOST_REFUSED * len(own)):
            failing[name] = f"{count[MATCHED]} of {len(own)} match"
    return failing


def _column(row):
    if row.outcome == REFUSED and row.detail.startswith("PyTorch cannot export"):
        return "no export"
    return row.detail if row.outcome == MATCHED else row.outcome


def summary(rows, is_complete):
    columns = [*GRADES, REFUSED, "no export", INVALID, WRONG, CRASHED]
    yield "".join(f"{title:>12}" for title in ["", "samples", *columns])
    groups = {group: [row for row in rows if row.group == group] for group in DTYPES}
    groups["all"] = [row for row in rows if row.group != DIRECT]
    groups[DIRECT] = [row for row in rows if row.group == DIRECT]
    groups["core"] = [row for row in rows if row.owners]
    for title, own in groups.items():
        count = collections.Counter(map(_column, own))
        yield "".join(f"{cell:>12}" for cell in [title, len(own), *(count[c] for c in columns)])
    if is_complete:
        failing, total = _failing_operators(rows), len(core.operators())
        yield f"{total - len(failing)} of {total} core operators pass. These do not:"
        yield from (f"  {name}: {why}" for name, why in failing.items())
