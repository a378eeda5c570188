"""Chains of kernels that run in row tiles."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, channels_last, check, lowered, on_threads, sample, spy

import fuseline
from fuseline.runtime import host
from fuseline.runtime.arena import ArenaPool
from fuseline.runtime.build import linking


def use_level2(monkeypatch, kilobytes):
    cpu = replace(host.cpu(), level2_bytes=kilobytes << 10)
    monkeypatch.setattr(host, "cpu", lambda: cpu)


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """The images of these tests are too large for it, whatever this machine has."""
    use_level2(monkeypatch, 512)


def bottleneck(x, widen, filters, narrow, stride=1):
    wide = F.relu6(F.conv2d(x, widen, padding=widen.shape[-1] // 2))
    mixed = F.conv2d(wide, filters, None, stride, filters.shape[-1] // 2, 1, filters.shape[0])
    result = F.conv2d(F.relu6(mixed), narrow)
    return result + x if stride == 1 else result


def inputs(samples, height, width, first_taps=1, taps=3):
    x = channels_last(samples, 8, height, width)
    shapes = ((96, 8, first_taps, first_taps), (96, 1, taps, taps), (8, 96, 1, 1))
    return x, *(sample(*shape) / 8 for shape in shapes)


def test_a_bottleneck_is_one_kernel():
    check(bottleneck, *inputs(1, 64, 45), kernels=1)


def test_a_saved_model_links_two_kernels_in_row_tiles(monkeypatch, tmp_path):
    (x, *first), (_, *second) = inputs(1, 64, 45), inputs(1, 64, 45)

    def both(pixels):
        y = bottleneck(pixels.permute(0, 3, 1, 2), *first)
        return y.permute(0, 2, 3, 1), bottleneck(y, *second, stride=2).permute(0, 2, 3, 1)

    given = (x.permute(0, 2, 3, 1),)
    linked = spy(monkeypatch, linking, "link")
    fuseline.export(both, tmp_path / "model", given)
    assert sum("run_row_tiles" in source for source, _ in linked[0]) == 2
    assert_same(fuseline.load(tmp_path / "model")(*given), both(*given))


def test_strided_row_tiles_of_any_number_of_samples():
    report = check(lambda *args: bottleneck(*args, stride=2), *inputs(2, 63, 50), more=[inputs(3, 63, 50)])
    assert "run_row_tiles" in report.kernels[0].source


@pytest.mark.sweep
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [(1, 96, 33, 3, 5), (16, 14, 14, 1, 3), (3, 48, 40, 3, 1)])
def test_other_chains(shape, stride):
    check(lambda *args: bottleneck(*args, stride=stride), *inputs(*shape))


def test_an_image_that_is_wanted_whole_is_stored_whole():
    def fn(x, widen, filters, _):
        wide = F.conv2d(x, widen)
        return F.conv2d(wide, filters, padding=1, groups=96), wide

    check(fn, *inputs(1, 64, 45), kernels=2)


def test_row_tiles_do_not_depend_on_the_thread_count():
    fast, args = fuseline.compile(bottleneck, strict=True), inputs(1, 64, 45)
    alone, *others = on_threads(lambda: fast(*args), (1, 3, 17, 40))  # with 8 tiles, the last two share each
    assert all(torch.equal(alone, other) for other in others)


def test_the_cache_of_the_target_decides_the_tiles(monkeypatch):
    def heights(kilobytes):
        use_level2(monkeypatch, kilobytes)
        _, schedule = lowered(bottleneck, *inputs(1, 64, 45))
        return [tile.height for kernel in schedule.steps for tile in kernel.body.row_tiles[-1:]]

    assert [heights(kilobytes) for kilobytes in (256, 512, 4096)] == [[4], [8], []]


@pytest.mark.parametrize(("disabled", "is_tiled"), [("row_tiles", False), ("prologue", True)])
def test_only_its_own_switch_turns_it_off(disabled, is_tiled):
    report = check(bottleneck, *inputs(1, 64, 45), disable_fusions=disabled)
    assert any("in row tiles" in kernel.ir for kernel in report.kernels) == is_tiled


def test_no_tile_overwrites_an_input_that_its_neighbour_reads():
    check(lambda x, *weights: x.copy_(bottleneck(x, *weights)), *inputs(1, 64, 45))


def test_a_row_tile_may_overwrite_its_residual():
    def fn(x, widen, filters, narrow, square):
        shortcut = F.conv2d(x, square, padding=1).relu()
        mixed = F.conv2d(F.conv2d(x, widen).relu(), filters, padding=1, groups=96)
        return F.conv2d((F.conv2d(mixed, narrow) + shortcut).relu(), square, dilation=20)

    report = check(fn, *inputs(1, 128, 70), sample(8, 8, 3, 3) / 8)
    assert "run_row_tiles" in report.kernels[1].source


def test_row_tiled_images_take_no_room_in_the_arena(monkeypatch):
    asked = spy(monkeypatch, ArenaPool, "take", at=1)
    check(bottleneck, *inputs(1, 64, 45))
    assert 0 < max(asked) < 64 * 45 * 96
