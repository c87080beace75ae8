"""A mixed integer linear program, built a column and a row at a time and solved by HiGHS."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from oarlock_dialects.errors import CompileError

# A variable's number, and its coefficient.
Terms = Iterable[tuple[int, float]]

# Not a time, so that a model always gets the same plan.
_MOST_BRANCHES = 1000
_GAP = 1e-6


class IntegerProgram:
    def __init__(self) -> None:
        self._costs: list[float] = []
        self._is_binary: list[bool] = []
        self._rows: list[tuple[float, dict[int, float], float]] = []

    def variable(self, cost: float = 0, is_binary: bool = False) -> int:
        """None is ever negative."""
        self._costs.append(cost)
        self._is_binary.append(is_binary)
        return len(self._costs) - 1

    def require(self, terms: Terms, least: float = -math.inf, most: float = math.inf) -> None:
        summed: dict[int, float] = {}
        for variable, coefficient in terms:
            summed[variable] = summed.get(variable, 0) + coefficient
        self._rows.append((least, {v: c for v, c in summed.items() if c}, most))

    def minimize(self) -> list[float] | None:
        """The variables' values, or None if none were found that meet the requirements."""
        # Few compilations need it, and it takes a tenth of a second to load.
        import highspy

        solver = highspy.Highs()  # type: ignore[no-untyped-call]
        options = {"output_flag": False, "mip_max_nodes": _MOST_BRANCHES}
        for name, value in (options | {"mip_rel_gap": 0.0, "mip_abs_gap": _GAP}).items():
            solver.setOptionValue(name, value)
        model, kinds = highspy.HighsLp(), highspy.HighsVarType
        model.num_col_, model.num_row_ = len(self._costs), len(self._rows)
        model.col_cost_, model.col_lower_ = self._costs, [0.0] * len(self._costs)
        model.col_upper_ = [1.0 if is_binary else math.inf for is_binary in self._is_binary]
        model.integrality_ = [kinds.kInteger if b else kinds.kContinuous for b in self._is_binary]
        model.row_lower_ = [least for least, _, _ in self._rows]
        model.row_upper_ = [most for _, _, most in self._rows]
        matrix, rows = model.a_matrix_, [terms for _, terms, _ in self._rows]
        matrix.format_ = highspy.MatrixFormat.kRowwise
        matrix.start_ = [0, *itertools.accumulate(map(len, rows))]
        matrix.index_ = [variable for terms in rows for variable in terms]
        matrix.value_ = [coefficient for terms in rows for coefficient in terms.values()]
        if highspy.HighsStatus.kError in (solver.passModel(model), solver.run()):
            raise CompileError("HiGHS failed to solve an integer program")
        is_feasible = solver.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible
        return list(solver.getSolution().col_value) if is_feasible else None
