"""Python around the ops means what it means in eager. What cannot be traced is a reported graph break.

Each story is played without and with the compiler, and must give the same values and leave the same state.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import operator
import random
import sys
import time
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline

GOOD, BAD = torch.tensor([1]), torch.tensor([9])
counter = 0


def ramp():
    return torch.arange(4.0)


def thrice(function, *args):
    return [function(*(args or [ramp()])) for _ in range(3)]


def outcome(function, *args, **kwargs):
    """The result, or the name of the error as eager would raise it."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")


def good_and_bad(function):
    return [outcome(function, ramp(), index) for index in (GOOD, BAD, GOOD)]


def assert_same(got, want):
    assert type(got) is type(want), (got, want)
    if isinstance(want, torch.Tensor | np.ndarray):
        torch.testing.assert_close(got, want)
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert got == want


def play(story, compile):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Fuseline failed to compile")
        return story(compile), random.random(), np.random.random()


def as_in_eager(story, **options):
    def test():
        want = play(story, lambda function, **_: function)
        assert_same(play(story, functools.partial(fuseline.compile, **options)), want)

    return test


def as_in_eager_and_one_graph(story):
    return as_in_eager(story, strict=True)


# Random numbers


@as_in_eager_and_one_graph
def test_a_drawn_gain_scales_a_tensor(compile):
    by_python = compile(lambda x: x * random.uniform(0.5, 1.5))
    return thrice(by_python), thrice(compile(lambda x: x * np.random.rand()))


@as_in_eager_and_one_graph
def test_layer_drop_draws_but_drops_nothing_in_inference(compile):
    def layers(x, training=False):
        for draw in (random.uniform, np.random.uniform):
            chance = draw(0, 1)
            x = x if training and chance < 0.5 else x + 1
        return x

    return thrice(compile(layers))


USES_OF_RANDOM = {
    "branch": lambda: 1 if random.random() < 0.5 else 2,
    "type": lambda: (isinstance(random.random(), float), torch.is_tensor(random.random())),
    "key": lambda: ({0: "a", 1: "b"}.get(random.randint(0, 1)), random.randint(0, 1) in {1}),
    "text": lambda: f"{random.random():.2f}",
    "promotion": lambda: ramp().sum() * random.random(),
    "sequences": lambda: (random.choice([1, 2, 3]), random.sample(range(9), 3), random.gauss(0, 1)),
    "seed": lambda: (random.seed(41), random.randint(1, 1000)),
    "local generator": lambda: random.Random(3).random(),
    "arrays": lambda: (np.random.rand(), np.random.rand(2), np.random.permutation(4)),
    "seed of numpy": lambda: (np.random.seed(3), np.random.randint(0, 99)),
}


@pytest.mark.parametrize("use", USES_OF_RANDOM.values(), ids=USES_OF_RANDOM)
def test_draws_are_eagers(use):
    as_in_eager(lambda compile: thrice(compile(lambda x: (x + 1, use()))))()


@as_in_eager
def test_each_call_shuffles_anew(compile):
    def augment(x):
        order = list(range(4))
        random.shuffle(order)
        return x[order]

    return thrice(compile(augment))


@as_in_eager
def test_a_private_generator_advances(compile):
    dice = random.Random(5)
    roll = compile(lambda x: x + dice.randint(0, 1000), dynamic=True)
    return [roll(torch.zeros(length)) for length in (4, 5, 5, 6)], dice.random()


# Memoized functions


@as_in_eager_and_one_graph
def test_the_graph_reads_the_table_that_the_cache_holds(compile):
    state = {"level": 1}
    table = functools.cache(lambda length: torch.ones(length) * state["level"])
    shift = compile(lambda x: (x + table(4), table(4)))
    first, returned = shift(ramp())
    is_the_same = returned is table(4)
    table(4).add_(1)
    state["level"] = 5
    second, _ = shift(ramp())
    table.cache_clear()
    return first, is_the_same, second, shift(ramp())


@as_in_eager_and_one_graph
def test_a_memoized_object_keeps_its_changes(compile):
    notes, total = functools.cache(lambda: []), functools.cache(lambda: torch.zeros(4))
    record = compile(lambda x: (notes().append(1), total().add_(x) + 1))
    return thrice(record), notes(), total()


@as_in_eager_and_one_graph
def test_each_model_has_its_own_memoized_table(compile):
    class Shift(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.register_buffer("base", ramp() * scale)

        @functools.lru_cache  # noqa: B019
        def table(self, offset):
            return self.base + offset

        def forward(self, x):
            return x + self.table(1)

    call, models = compile(lambda model, x: model(x)), [Shift(1), Shift(2)]
    before = [call(model, ramp()) for model in models]
    models[0].base.add_(1)
    return before, call(models[0], ramp()), compile(Shift(3))(ramp())


@as_in_eager_and_one_graph
def test_one_graph_serves_memoized_tables_of_any_size(compile):
    table = functools.cache(lambda length: torch.ones(length))
    shift = compile(lambda x: x + table(len(x)))
    return [shift(torch.ones(length)) for length in range(2, 14)]


@as_in_eager_and_one_graph
def test_a_memoized_table_of_any_size_is_the_one_in_the_cache(compile):
    @functools.cache
    def tables(shape, *, length):
        return torch.ones(shape), length + 1, (torch.arange(length),)

    def shift(x):
        ones, count, (steps,) = tables(x.shape, length=len(x))
        return x * ones + steps + count

    fast, results = compile(shift), []
    for length in (2, 3, 4, 3, 4):
        results.append(fast(torch.ones(length)))
        tables(torch.Size([length]), length=length)[0].mul_(3)
    return results


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_random_table_is_drawn_once(dynamic):
    table = functools.cache(lambda length: torch.randn(length))
    want = ramp() + table(4)
    assert_same(fuseline.compile(lambda x: x + table(len(x)), dynamic=dynamic)(ramp()), want)


@as_in_eager
def test_trying_a_memoized_function_draws_nothing(compile):
    table = functools.cache(lambda length: torch.randn(length))
    table(4)
    return compile(lambda x: x + table(4))(ramp()), torch.rand(2)


@as_in_eager_and_one_graph
def test_equal_keys_and_varying_floats_share_a_graph(compile):
    settings = dataclasses.make_dataclass("Settings", ["gain"], frozen=True)
    table, root = functools.cache(lambda key: ramp() * key.gain), functools.cache(lambda number: number**0.5)
    scale = compile(lambda x, key, number: x * table(key) * root(number))
    return [scale(ramp(), settings(2 + step // 10), step + 0.5) for step in range(12)]


@as_in_eager
def test_a_memoized_table_of_a_symbolic_size_keeps_its_changes(compile):
    total = functools.cache(lambda length: torch.zeros(length))
    return thrice(compile(lambda x: total(len(x)).add_(x) + 1, dynamic=True))


@pytest.mark.parametrize(
    "compute",
    [lambda n, step: n * step, lambda n, step: torch.ones(n * step), lambda n, step: step / n],
    ids=["integer", "shape", "float"],
)
def test_a_cache_by_size_keeps_the_results_for_an_earlier_state(compute):
    def story(compile):
        settings = types.SimpleNamespace(step=2.0 if isinstance(compute(1, 1), float) else 2)
        memoized = functools.cache(lambda n: compute(n, settings.step))
        scaled = compile(lambda x: (x[:, None] * memoized(len(x) + 1)).sum(1), dynamic=True)
        results = [scaled(torch.ones(n)) for n in (3, 4)]
        settings.step += 1
        return results, [scaled(torch.ones(n)) for n in (5, 4, 3, 6)]

    as_in_eager(story)()


@as_in_eager_and_one_graph
def test_a_memoized_number_of_a_size_and_a_global_stays_in_the_graph(compile):
    memoized = functools.cache(lambda n: n // 2 + counter)
    scaled = compile(lambda x: x * memoized(len(x)), dynamic=True)
    return [scaled(torch.ones(n)) for n in range(3, 20)]


@as_in_eager
def test_a_memoized_function_has_its_effects_once(compile):
    calls = []
    offset = functools.cache(lambda key: calls.append(key) or 1)
    return thrice(compile(lambda x: x + offset("key"))), calls


@as_in_eager
def test_a_cache_is_filled_after_the_changes_before_it(compile):
    settings = types.SimpleNamespace(level=1)
    table, level = (
        functools.cache(lambda: torch.ones(4) * settings.level),
        functools.cache(lambda: settings.level),
    )

    def shift(x):
        settings.level = 2
        return level(), x + table()

    return thrice(compile(shift)), table(), level()


# Generators and iterators


@as_in_eager
def test_a_returned_generator_takes_values_and_writes_only_when_advanced(compile):
    def cooling(state):
        def steps():
            for _ in range(3):
                factor = yield state.mul_(0.5).sum()
                state.mul_(factor)

        return steps()

    state = torch.ones(4)
    steps = compile(cooling)(state)
    return state.clone(), next(steps), steps.send(3), state


@as_in_eager
def test_a_generator_stays_lazy_across_a_break_and_in_an_attribute(compile):
    holder = types.SimpleNamespace()

    def start(x):
        holder.steps = steps = (x + 1 for _ in range(3))
        first = next(steps)
        torch._dynamo.graph_break()
        x.add_(1)
        return first, next(steps)

    return compile(start)(x := ramp()), x.add_(1).clone(), list(holder.steps)


@as_in_eager
def test_an_abandoned_generator_cleans_up_at_once(compile):
    notes = []

    def items():
        try:
            yield from (1, 2)
        finally:
            notes.append("closed")

    def first(x):
        item = next(items())
        notes.append("after")
        return x + item

    return thrice(compile(first)), notes


@as_in_eager
def test_an_iterator_that_comes_in_is_advanced(compile):
    drain = compile(lambda x, items: (x + 1, list(items)))
    iterators = iter((1, 2)), iter(range(2)), iter([1, 2]), itertools.repeat(1, 2)
    return [(drain(ramp(), items), list(items)) for items in iterators]


@as_in_eager
def test_a_returned_iterator_follows_its_list(compile):
    items = [1, 2]
    _, iterator = compile(lambda x: (x + 1, iter(items)))(ramp())
    items.append(3)
    return list(iterator)


@as_in_eager
def test_a_coroutine_waits_to_be_run(compile):
    async def later(x):
        return x + 1

    coroutine = compile(lambda x: later(x))(x := ramp())
    x.add_(1)
    with pytest.raises(StopIteration) as end:
        coroutine.send(None)
    return end.value.value


# Errors that depend on values


@as_in_eager
def test_a_caught_error_leads_to_the_fallback(compile):
    def factor(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except RuntimeError:
            return torch.linalg.cholesky(matrix + 5 * torch.eye(3))

    fast = compile(factor)
    return fast(torch.eye(3) * 2), fast(-torch.eye(3))


@as_in_eager
def test_an_op_whose_result_is_unused_still_raises_into_a_handler(compile):
    def is_valid(x, index):
        try:
            x[index]
        except (KeyError, LookupError):
            return False
        return True

    def is_valid_too(x, index):
        with contextlib.suppress(IndexError):
            return x[index] is not None
        return False

    return good_and_bad(compile(is_valid)), good_and_bad(compile(is_valid_too))


@as_in_eager_and_one_graph
def test_handlers_that_cannot_recover_leave_one_graph(compile):
    def look_up(x, index):
        try:
            with contextlib.suppress(KeyError):
                found = x[index]
        except (TypeError, AttributeError):
            found = x
        except IndexError as error:
            raise KeyError(index) from error
        try:
            return found + 1
        except Exception:
            return found

    return good_and_bad(compile(look_up))


@as_in_eager
def test_a_number_that_overflows_raises_into_a_handler(compile):
    def fill(x, number):
        try:
            return x.to(torch.int8).fill_(number)
        except RuntimeError:
            return x

    fast = compile(fill)
    return [fast(ramp(), number) for number in (1, 2, 300)]


@as_in_eager_and_one_graph
def test_a_context_manager_sees_the_error(compile):
    notes = []

    class Forgiving:
        def __enter__(self):
            notes.append("entered")

        def __exit__(self, kind, error, traceback):
            notes.append(kind is None)
            return True

    def look_up(x, index):
        with Forgiving():
            x = x[index]
        return x

    return good_and_bad(compile(look_up)), notes


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_effects_before_an_error_and_in_finally_happen_once(mode):
    def story(compile):
        notes, steps, calls = [], torch.zeros(4), 0

        def look_up(x, index, *rest, label="label", **extra):
            nonlocal calls
            calls += 1
            steps[:2].add_(1)
            try:
                return x[index], notes.append((rest, label, extra, (lambda: index.shape)()))
            finally:
                notes.append("finally")

        return good_and_bad(functools.partial(compile(look_up), more=1)), notes, steps, calls

    with mode():
        as_in_eager_and_one_graph(story)()


@as_in_eager
def test_effects_before_a_break_are_not_repeated_after_an_error(compile):
    notes = []

    def look_up(x, index):
        with torch.no_grad():
            notes.append("before")
            torch._dynamo.graph_break()
            notes.append("after")
            return x[index]

    return good_and_bad(compile(look_up)), notes, torch.is_grad_enabled()


@as_in_eager_and_one_graph
def test_statistics_are_updated_before_a_bad_label(compile):
    norm = nn.BatchNorm1d(2)
    loss = compile(lambda x, labels: F.cross_entropy(norm(x), labels))
    return outcome(loss, ramp().view(2, 2), torch.tensor([0, 7])), norm.running_mean, norm.num_batches_tracked


@as_in_eager
def test_an_assertion_on_a_tensor_raises_an_assertion_error(compile):
    # pytest would rewrite an `assert` in this file.
    exec("def checked(x):\n assert (x >= 0).all(), 'negative'\n return x + 1", scope := {})
    checked = compile(scope["checked"])
    return checked(ramp()), outcome(checked, -ramp())


@pytest.mark.parametrize("make", [list, dict, set, lambda: [ramp()], lambda: (ramp(),), collections.deque])
@pytest.mark.parametrize("is_same", [lambda a, b: a is b, operator.is_not], ids=["is", "is_not"])
def test_two_containers_become_one(make, is_same):
    def story(compile):
        choose, a, b = compile(lambda x, a, b: x + 1 if is_same(a, b) else x - 1), make(), make()
        return [choose(ramp(), *pair) for pair in ((a, b), (a, a), (b, a))]

    as_in_eager(story)()


# Side effects


@as_in_eager_and_one_graph
def test_a_new_object_changes_the_state_that_its_methods_hold(compile):
    stages = []

    class Stage:
        def __enter__(self, history=[]):  # noqa: B006
            history.append(1)
            stages.append(len(history))

        def __exit__(self, *error):
            return False

    def pipeline(x):
        with Stage():
            return x + 1

    return thrice(compile(pipeline)), stages


@as_in_eager
def test_a_recently_used_entry_moves_to_the_end(compile):
    tables = collections.OrderedDict(en=ramp(), de=ramp(), fr=ramp())

    def shift(x, language):
        tables.move_to_end(language)
        return x + tables[language]

    return compile(shift)(ramp(), "en"), list(tables)


@as_in_eager_and_one_graph
def test_a_bounded_deque_stays_bounded(compile):
    history = collections.deque([1, 2], maxlen=2)
    record = compile(lambda x: (x + 1, history.append(history[0] + 2), sum(history), len(history)))
    return thrice(record), list(history)


@as_in_eager_and_one_graph
def test_a_symbolic_size_pops_from_a_list(compile):
    def pick(x):
        choices = [1, 2, 3]
        return x + 1, choices.pop(x.shape[0] % 3), choices

    fast = compile(pick, dynamic=True)
    return [fast(torch.ones(length)) for length in (4, 5, 6, 7)]


@as_in_eager
def test_python_that_crashes_dynamo_runs(compile):
    label = compile(lambda x: (x + 1, f"{len(x):03d}", "%d" % len(x)), dynamic=True)  # noqa: UP031
    return [label(torch.ones(length)) for length in (4, 5)]


@as_in_eager_and_one_graph
def test_two_arguments_may_become_one_object(compile):
    def counts(kind, add):
        count, shared = compile(lambda x, first, second: (x + 1, add(first), len(second))), kind()
        return count(ramp(), kind(), kind()), count(ramp(), shared, shared)

    return [
        *(counts(kind, lambda items: items.append(1)) for kind in (list, lambda: [1], collections.deque)),
        counts(set, lambda items: items.add(1)),
        counts(dict, lambda items: items.update(key=1)),
    ]


@as_in_eager
def test_a_forward_that_is_replaced_and_deleted(compile):
    def steer(layer, x):
        layer.forward = lambda x: x + 1
        steered = layer(x)
        del layer.forward
        return steered, layer(x)

    return compile(steer)(nn.Identity(), ramp())


@as_in_eager
def test_instances_and_subclasses_see_a_changed_class(compile):
    class Base:
        count = 0

    class Derived(Base):
        pass

    def step(x):
        Base.count += 1
        return x + 1, Derived.count, Derived().count

    return thrice(compile(step)), Base.count


@as_in_eager
def test_a_global_is_one_variable_however_it_is_reached(compile):
    def through_globals(x):
        globals()["counter"] += 1
        return x + 1, counter

    def through_the_module(x):
        module.counter += 1
        return x + 1, counter

    module = sys.modules[__name__]
    module.counter = 0
    return thrice(compile(through_globals)), thrice(compile(through_the_module)), counter


@as_in_eager
def test_setters_finalizers_and_subclasses_of_containers(compile):
    notes, numbers, marks = [], [1], type("Marks", (set,), {})()

    class Gauge:
        level = property(lambda self: self.stored, lambda self, level: setattr(self, "stored", level + 1))

        def __del__(self):
            notes.append("deleted")

    def set_level(x):
        gauge.level = 1
        return x + 1, gauge.level

    def repeat(x, items=numbers):
        items *= 2
        return x + 1

    gauge = Gauge()
    changes = set_level, repeat, lambda x: (x + 1, marks.add(1)), lambda x: (x + 1, Gauge() is None)
    return [compile(change)(ramp()) for change in changes], numbers, sorted(marks), list(notes)


@as_in_eager
def test_a_string_shows_the_values_of_its_time(compile):
    def describe(x):
        text = f"{x}"
        x.add_(1)
        return text

    return compile(describe)(ramp())


@as_in_eager_and_one_graph
def test_a_list_of_symbolic_sizes_is_formatted(compile):
    return compile(lambda x: (x + 1, f"shape {list(x.shape)}"), dynamic=True)(ramp())


@as_in_eager
def test_a_string_shows_a_list_before_its_change(compile):
    def describe(x):
        sizes = [list(x.shape)]
        text = f"shape {sizes}"
        sizes[0].append(1)
        return x + 1, text

    return compile(describe, dynamic=True)(ramp())


@as_in_eager
def test_a_setting_that_is_changed_stays_changed(compile):
    def widen(x):
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
        return x + 1

    try:
        return compile(widen)(ramp()), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)


def test_time_and_identity_are_no_constants():
    stamp = fuseline.compile(lambda x: (x + 1, id(x), time.monotonic_ns()))
    for x in [ramp(), ramp()]:
        before = time.monotonic_ns()
        _, identity, now = stamp(x)
        assert identity == id(x) and now >= before


# Assignments to `.data`


def swap(front, back):
    kept = front.data
    front.data = back.data
    back.data = kept
    return front - back


def return_the_old_data(front, back):
    old = front.data
    front.data = back + 1
    return old


def use_an_old_view(front, back):
    view = front[:2]
    front.data = back + 1
    return view + 1


def assign_and_write(front, back):
    front.data = front.data + 1
    front.data *= 2
    return front + back


@pytest.mark.parametrize("assign", [swap, return_the_old_data, use_an_old_view, assign_and_write])
def test_old_views_keep_the_old_data(assign):
    def story(compile):
        front, back = ramp(), ramp() * 2
        return compile(assign)(front, back), front, back

    as_in_eager(story)()


def test_a_constraint_on_a_weight_breaks_no_graph():
    weight = nn.Parameter(ramp())

    @torch.no_grad()
    def constrain(x):
        weight.data = weight.data + 1
        return x + weight

    assert fuseline.explain(constrain, ramp()).graph_breaks == []
    start = weight.detach().clone()
    assert_same(thrice(fuseline.compile(constrain)), [ramp() + start + step for step in (1, 2, 3)])


# Reports


def recover(x):
    try:
        return x[x.long()]
    except IndexError:
        return x


def delete_a_replacement(x, layer=nn.Identity()):  # noqa: B008
    x = x + 1
    layer.forward = torch.neg
    del layer.forward
    return x


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda x: x + random.Random(0).choice([1, 2]), "random numbers are drawn in Python"),
        (lambda x: (x + 1, random.uniform(0, 1) < 0.5), "a random number is used by Python code"),
        (lambda x: (x + step for step in range(2)), "a generator outlives the graph"),
        (recover, "can raise an error that the program catches"),
        (delete_a_replacement, "forward is replaced and then deleted"),
    ],
)
def test_explain_gives_the_reason_and_strict_refuses(function, reason):
    reasons = [fallback.reason for fallback in fuseline.explain(function, ramp()).fallbacks]
    assert any(reason in text for text in reasons), reasons
    assert not any("step_unsupported" in text for text in reasons), reasons
    with pytest.raises(fuseline.Unsupported, match=reason):
        fuseline.compile(function, strict=True)(ramp())
