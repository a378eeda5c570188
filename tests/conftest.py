import os
from functools import partial

import harness
import pytest
import torch

from fuseline.runtime import host
from fuseline.target import CPUS

# Cases that are left to `make test-sweeps`, while quicker ones of the same test or code are not.
SLOW_CASES = (
    "test_max_pooling_is_one_kernel[triton",
    "test_windows_are_filled[triton",
    "test_workloads_fuse_as_in_cpp[feed_forward]",
    "test_two_graphs_generate_any_text[None]",
    "test_gradients_of_a_weight_with_symbolic_sizes",
    "test_the_twentieth_model_is_as_compiled_as_the_first[nested",
    "test_the_twentieth_model_is_as_compiled_as_the_first[decorated",
    "test_awkward_sizes[triton-130-900-260]",
    "test_long_chain[triton]",
    "test_long_sums_stay_accurate[triton]",
    "test_causal_with_grouped_queries[triton]",
    "test_training_with_varying_sizes",
    "test_a_warm_process_skips_aot_autograd",
    "test_launch_reaches_the_driver",
    "test_spawned_child_takes_a_compiled_module",
    "test_a_sample_agrees_with_eager[module_db]",
    "test_training_raises_no_alarm",
    "test_small_bert_fuses_as_in_cpp",
    "test_cpu_works_without_triton",
    "test_a_fractional_factor_that_eager_ignores_for_small_inputs",
    "test_deleting_it_frees_weights_and_arenas[<lambda>]",
    "test_gradients_need_no_fallback",
    "test_memory_stays_flat[False-100000]",
    "test_rule_and_gradient[triton-bilinear",
    "test_decoding_from_a_mostly_masked_cache[triton",
    "test_symbolic_sizes[transposed dilated]",
    "test_work_grows_as_the_graph_does[fan",
    "test_transformer_serves_every_batch_and_length",
    "test_a_sample_agrees_with_eager[common_nn]",
    "test_writes_through_an_alias_are_seen_by_the_mark_alone[loaded]",
    "test_writes_through_an_alias_are_seen_by_the_mark_alone[mapped]",
    *(
        f"{test}[{flag}-{source}]"
        for test in (
            "test_an_array_may_write_anywhere",
            "test_a_numpy_array_is_followed_for_as_long_as_it_lives",
        )
        for flag in (True, False)
        for source in ("one storage", "loaded", "mapped")
    ),
    "test_packed_sequences[projected]",
    "test_packed_sequences[gru]",
    "test_results_and_gradients[projected]",
    "test_packing_and_padding_in_the_graph[True]",
)


def pytest_addoption(parser):
    choices = ("sample", "all")
    parser.addoption("--builds", choices=choices, default="sample", help="Triton kernels to build for GPUs")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.name.startswith(SLOW_CASES):
            item.add_marker(pytest.mark.sweep)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """New for each run, and shared by its workers."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSELINE_CACHE_DIR", str(folder / "kernels"))
        patch.setenv("TRITON_CACHE_DIR", str(folder / "triton"))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=CPUS)
def each_width(request, monkeypatch):
    cpu = harness.cpu_that_runs_here(request.param)
    monkeypatch.setattr(host, "cpu", lambda: cpu)


@pytest.fixture(params=["cpp", "triton"])
def target(request):
    return request.param


ON_A_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpp", "triton", ON_A_GPU])
def check(request):
    """`harness.check` on each back end."""
    if request.param == "cpp":
        yield partial(harness.check, target="cpp")
    else:
        yield from _on_triton(request)


@pytest.fixture(params=["triton", ON_A_GPU])
def check_triton(request):
    yield from _on_triton(request)


def _on_triton(request):
    pytest.importorskip("triton")
    import targets

    if request.param == "gpu":
        with targets.relocated_to(torch.device("cuda", 0)):
            yield partial(harness.check, target="triton")
    else:
        with targets.bound_variants() as variants, targets.bounds_checked():
            yield partial(harness.check, target="triton")
        targets.build_share(variants, request.config.getoption("builds"))
