import functools

import pytest

from ding_rlhf import InputError
from ding_rlhf.framework import Context, OnlineRLContext, Pipeline, Task, declare, run_once


def running(*steps, max_step=1, ctx=None):
    with Task().start(ctx) as task:
        for step in steps:
            task.use(step)
        task.run(max_step)
        return task.ctx


def around(seen, name):
    def step(ctx):
        seen.append(f"{name} in")
        try:
            yield
        finally:
            seen.append(f"{name} out")

    return step


def test_generators_resume_in_reverse_also_inside_serial():
    seen = []
    running(around(seen, "a"), Task().serial(around(seen, "b"), around(seen, "c")), lambda ctx: seen.append("d"))
    assert seen == ["a in", "b in", "c in", "d", "c out", "b out", "a out"]


def test_an_error_runs_the_finally_of_suspended_generators_and_cannot_be_swallowed():
    seen = []

    def swallowing(ctx):
        try:
            yield
        except ZeroDivisionError:
            seen.append("caught")

    with pytest.raises(ZeroDivisionError):
        running(around(seen, "a"), swallowing, lambda ctx: 1 / 0)
    assert seen == ["a in", "caught", "a out"]


def test_only_kept_fields_reach_the_next_iteration():
    seen = []

    def step(ctx):
        seen.append((ctx.total_step, getattr(ctx, "kept_one", None), getattr(ctx, "other", None), ctx.is_last))
        ctx.kept_one = ctx.other = "set"
        ctx.keep("kept_one")

    running(step, max_step=2)
    assert seen == [(0, None, None, False), (1, "set", None, True)]


def test_finish_stops_after_the_running_iteration():
    seen = []
    with Task().start() as task:
        task.use(lambda ctx: setattr(task, "finish", ctx.total_step == 1)).use(lambda ctx: seen.append(ctx.iteration))
        task.run()
    assert seen == [1, 2]


def test_a_wrapper_decorates_steps_added_before_and_after_it():
    seen = []

    def wrapper(step):
        return lambda ctx: (seen.append("wrapped"), step(ctx))[1]

    with Task().start() as task:
        task.use(lambda ctx: seen.append("a")).use_wrapper(wrapper).use(around(seen, "b"))
        task.run(1)
    assert seen == ["wrapped", "a", "wrapped", "b in", "b out"]


def test_listeners_run_in_order_and_their_errors_surface():
    task, seen = Task(), []
    task.once("x", lambda n: seen.append(("once", n)))
    task.on("x", seen.append)
    task.emit("x", 1)
    task.emit("x", 2)
    task.off("x", seen.append)
    task.emit("x", 3)
    assert seen == [("once", 1), 1, 2]
    task.on("x", lambda n: 1 / n)
    with pytest.raises(ZeroDivisionError):
        task.emit("x", 0)


def test_two_tasks_share_nothing():
    inner = []
    outer = running(lambda ctx: inner.append(running(lambda ctx: None, max_step=3).total_step), max_step=2)
    assert (outer.total_step, inner) == (2, [3, 3])


def test_every_step_is_timed_under_its_own_name():
    def work(ctx, size=0):
        yield

    assert list(running(work, functools.partial(work, size=1)).timings) == ["work", "work_2"]


def named(name, **fields):
    return declare(name=name, **fields)(lambda ctx: pytest.fail("the list should have been refused"))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([named("learn", reads=["x"]), named("collect", writes=["x"])], "'learn' reads ctx.x, which 'collect' writes"),
        ([named("learn", reads=["x"])], "no middleware before it writes"),
        (
            [named("score", writes=["x"]), named("use", reads=["x"]), named("late", reads=["x"], writes=["x"])],
            "'late' changes ctx.x after 'use'",
        ),
    ],
)
def test_a_wrong_order_is_refused_by_name_before_the_first_iteration(steps, message):
    with pytest.raises(InputError, match=message):
        running(*steps)


def test_an_undeclared_step_may_write_what_a_declared_one_reads():
    reader = declare(reads=["x"])(lambda ctx: setattr(ctx, "y", ctx.x + 1))
    assert running(lambda ctx: setattr(ctx, "x", 1), reader).y == 2


class Counter:
    count = 0

    def __call__(self, ctx):
        yield
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_state_is_that_of_a_whole_iteration_and_restored_iterations_count_as_run():
    saved, counter = [], Counter()
    with Task().start(OnlineRLContext()) as task:
        task.on("checkpoint", lambda ctx: saved.append(task.state_dict()))
        task.use(task.serial(Counter())).run(2)
    assert [state["middleware"]["Counter"]["count"] for state in saved] == [1, 2]
    with Task().start(OnlineRLContext()) as task:
        task.on("restore", lambda ctx: task.load_state_dict(saved[1]))
        task.use(counter).run(5)
        assert (counter.count, task.ctx.total_step) == (5, 5)


def test_a_sub_list_runs_on_a_scratch_context():
    seen = []
    run_once(Task().serial(around(seen, "a"), lambda ctx: seen.append(ctx.tag)), Context(tag="scratch"))
    assert seen == ["a in", "scratch", "a out"]


def test_steps_that_could_not_run_to_their_end_are_refused():
    def twice(ctx):
        yield
        yield

    async def waiting(ctx):
        pass

    for step, message in ((twice, "yields twice"), (waiting, "is async"), (None, "must be callable")):
        with pytest.raises(InputError, match=message):
            running(step)


def test_a_pipeline_is_edited_by_name():
    pipeline = Pipeline([named("collect"), named("learn")])
    pipeline.insert_before("learn", named("a"))
    pipeline.insert_after("learn", named("b"))
    pipeline.replace("collect", named("c"))
    pipeline.remove("a")
    assert pipeline.names == ["c", "learn", "b"]
    with pytest.raises(InputError, match="Did you mean 'learn'"):
        pipeline.remove("lern")
