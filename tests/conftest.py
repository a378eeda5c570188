from functools import partial

import harness
import pytest
import torch


def pytest_addoption(parser):
    choices = ("sample", "all")
    parser.addoption("--builds", choices=choices, default="sample", help="Triton kernels to build for GPUs")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_to_interpret") and item.callspec.params["check"] == "triton":
            item.add_marker(pytest.mark.sweep)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, worker_id):
    """New for each run, and shared by its workers."""
    own = tmp_path_factory.getbasetemp()
    folder = own if worker_id == "master" else own.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSELINE_CACHE_DIR", str(folder / "kernels"))
        patch.setenv("TRITON_CACHE_DIR", str(folder / "triton"))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
