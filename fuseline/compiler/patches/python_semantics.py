"""Python that Dynamo would trace into something else than the interpreter runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from fuseline.compiler.patches.python import (
    caught_errors,
    collectives,
    containers,
    data_assignment,
    failed_graphs,
    graph_breaks,
    iterators,
    memoized_calls,
    older_releases,
    random_draws,
    side_effects,
)


@contextmanager
def preserved() -> Iterator[None]:
    with (
        graph_breaks.explained(),
        caught_errors.left_to_python(),
        collectives.run_once(),
        containers.tracked(),
        data_assignment.checked(),
        failed_graphs.run_again_in_python(),
        iterators.kept_lazy(),
        memoized_calls.served_by_their_caches(),
        older_releases.corrected(),
        random_draws.as_in_python(),
        side_effects.kept(),
    ):
        yield
