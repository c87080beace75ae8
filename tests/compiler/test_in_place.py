"""Steps write straight into state where that is safe, and a call that fails changes none of it."""

import numpy as np
import pytest
from compiled import assert_close, finish

import oarlock_runtime
from oarlock.in_process.scratch import load_contents
from oarlock_compiler.artifact import plan
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.driver import pipeline
from oarlock_dialects import control_flow, dtypes, ops
from oarlock_dialects.formulas import Term
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import ProgramBuilder

# No vector's width divides it.
SIDE = 37
RANDOM = np.random.default_rng(0)
SAFE = ("p", "m", "v", "early", "unread", "sometimes", "looped")
UNSAFE = ("turned", "left", "right", "returned", "positions")


def matrix():
    return RANDOM.standard_normal((SIDE, SIDE), np.float32)


def updates():
    with ProgramBuilder() as builder:
        g, written = (Term(builder.input(n, [SIDE, SIDE], dtypes.F32)) for n in ("g", "written"))
        index = Term(builder.input("index", [], dtypes.I64))
        names = (*SAFE, *UNSAFE[:-1])
        old = {name: Term(builder.state(name, matrix())) for name in names}
        old["positions"] = Term(builder.state("positions", np.array(0)))
        new = {"early": old["early"] * 0.5, "unread": Term(ops.matmul(g.value, g.value))}

        new["m"], new["v"] = old["m"] * 0.9 + g, old["v"] * 0.99 + g * g
        new["p"] = old["p"] - new["m"] / (new["v"].apply("abs") + 1)
        new["turned"] = Term(ops.transpose(old["turned"].value, [1, 0])) + 1
        new["left"], new["right"] = old["right"], old["left"]
        new["returned"] = old["returned"] + 1
        # A check needs the new value.
        new["positions"] = old["positions"] + index
        (chosen,) = control_flow.cond(
            (index > 1).value,
            lambda: [(old["sometimes"] + g).value],
            lambda: [old["sometimes"].value],
        )
        _, looped = control_flow.while_loop(
            lambda x: (Term(x[0]) > 0).value,
            lambda x: [(Term(x[0]) - 1).value, (Term(x[1]) * 0.5 + g).value],
            [index.value, old["looped"].value],
        )
        new |= {"sometimes": Term(chosen), "looped": Term(looped)}
        for name, value in new.items():
            ops.update(old[name].value, value.value)
        ops.update(written.value, (written + g).value)

        # These come last, and still see the old values.
        row = ops.broadcast(new["positions"].value, [SIDE], [])
        rows = [ops.gather(old[name].value, [row, 0]) for name in names]
        return finish(builder, [old["returned"].value, *rows])


@pytest.fixture(scope="module", params=["cpu", "simt"])
def compiled(request, tmp_path_factory):
    program, path = updates(), tmp_path_factory.mktemp("updates") / "model.oar"
    reference = program.copy()
    contents = pipeline.compile_program(program, request.param)
    write_artifact(contents, path)
    return reference, contents.plan, path


def test_only_unsafe_updates_are_copied(compiled):
    _, made, _ = compiled
    copies = [step for step in made.entry_points[0].steps if isinstance(step, plan.Copy)]
    targets = [step.destination for step in copies if step.destination.space in ("state", "input")]
    copied = {made.states[x.index].name if x.space == "state" else "written" for x in targets}
    # Of a swap, the values are saved first, and one launch then stores each.
    assert copied - {"left", "right"} == {"turned", "returned", "positions"}


def test_calls_agree_with_the_interpreter_and_a_failed_one_changes_nothing(compiled):
    reference, _, path = compiled
    interpreter, model = Interpreter(reference), oarlock_runtime.load(path)
    ours = matrix()
    theirs = ours.copy()
    for index in (2, 0, 40, 3, 1):
        g = matrix()
        if index > SIDE:
            with pytest.raises(oarlock_runtime.Error, match="index 42 is out of range"):
                model(g, ours, np.array(index))
        else:
            expected = interpreter(g, theirs, np.array(index))
            for pair in zip(model(g, ours, np.array(index)), expected, strict=True):
                assert_close(*pair)
        assert_close(ours, theirs)


def test_a_dying_operand_gives_its_block_to_the_result():
    with ProgramBuilder() as builder:
        x = builder.input("x", [64, 64], dtypes.F32)
        # Each is stored, since a scan reads and writes memory.
        summed = Term(ops.scan("sum", x, 0))
        program = finish(builder, [ops.scan("sum", (summed * summed).value, 1)])
    reference = program.copy()
    contents = pipeline.compile_program(program, "cpu")
    assert contents.plan.entry_points[0].arena_bytes == 64 * 64 * 4
    data = RANDOM.standard_normal((64, 64), np.float32)
    assert_close(load_contents(contents)(data), Interpreter(reference)(data)[0])


@pytest.mark.parametrize(("target", "promise"), [("cpu", "llvm.noalias"), ("simt", "__restrict__")])
def test_a_kernel_is_not_promised_that_shared_buffers_differ(target, promise):
    def promises(is_updated):
        with ProgramBuilder() as builder:
            x = Term(builder.input("x", [64], dtypes.F32))
            if is_updated:
                ops.update(x.value, (x + 1).value)
            program = finish(builder, [] if is_updated else [(x + 1).value])
        return pipeline.emit(program, target, "vector" if target == "cpu" else "source").count(
            promise
        )

    assert promises(is_updated=True) == promises(is_updated=False) - 2
