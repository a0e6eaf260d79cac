import importlib
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from tests.segments.pictures import agreement, scene
from torch_spahm import InputError, fuse
from torch_spahm.families import DirichletMultinomial
from torch_spahm.segments import describe, segment
from torch_spahm.segments._image import read

IMAGE, TRUTH = scene()


def test_it_finds_the_segments_and_numbers_them_by_size():
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    labels = segment(IMAGE)
    assert (labels.shape, labels.dtype, labels.max()) == (TRUTH.shape, np.int32, 3)
    assert agreement(labels, TRUTH) > 0.98
    assert (np.diff(np.bincount(labels.ravel())) <= 0).all()
    np.testing.assert_array_equal(segment(IMAGE), labels)
    np.testing.assert_array_equal(np.random.get_state()[1], before)  # noqa: NPY002


def test_a_faint_picture_has_the_same_segments():
    assert agreement(segment(0.5 + (IMAGE / 255 - 0.5) / 5), TRUTH) > 0.95


def test_a_grey_image_is_segmented():
    assert agreement(segment(np.array([0.1, 0.4, 0.7, 1.0])[TRUTH]), TRUTH) > 0.98


def test_regions_that_differ_only_in_texture_are_told_apart():
    y, x = np.indices((200, 200))
    stripes = 0.5 + 0.1 * np.sin(np.where(x < 100, x, y) * 1.5)
    assert agreement(segment(stripes), x < 100) > 0.85


@pytest.mark.parametrize(
    "form",
    [
        IMAGE / 255,
        IMAGE.astype(np.uint16) * 257,
        IMAGE.tolist(),
        torch.from_numpy(IMAGE),
        Image.fromarray(IMAGE),
        Image.fromarray(IMAGE).convert("CMYK"),
        np.dstack([IMAGE, np.full(TRUTH.shape, 255, np.uint8)]),
        Image.frombytes("RGBX", TRUTH.shape, np.pad(IMAGE, [(0, 0), (0, 0), (0, 1)]).tobytes()),
    ],
    ids=["float", "uint16", "list", "tensor", "pillow", "cmyk", "rgba", "rgbx"],
)
def test_every_form_of_an_image_reads_alike(form):
    np.testing.assert_allclose(read(form)[0], read(IMAGE)[0], atol=1e-3)


@pytest.mark.parametrize("channels", [1, 3])
def test_what_is_transparent_is_not_seen(channels):
    image = np.dstack([IMAGE[..., :channels] // 2, 255 * (TRUTH == 2)])
    assert agreement(segment(image), TRUTH == 2) > 0.98


@pytest.mark.parametrize("shape", [(16, 16), (16, 300, 3), (64, 64, 4)])
@pytest.mark.parametrize("value", [0.0, 0.5])
def test_a_flat_image_is_one_segment(shape, value):
    np.testing.assert_array_equal(segment(np.full(shape, value)), np.zeros(shape[:2]))


@pytest.mark.parametrize("image", [IMAGE.astype(np.uint16) * 16, (TRUTH == 2).astype(int)])
def test_a_nearly_black_image_warns(image):
    with pytest.warns(UserWarning, match="nearly black") as caught:
        segment(image)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("image", [np.zeros((32, 32)), np.indices((32, 32)).sum(0) % 2 == 0])
def test_flat_black_and_a_lone_superpixel_do_not_warn(image):
    assert not segment(image).any()


def test_a_long_strip_is_read_in_little_memory():
    strip = np.tile(np.repeat([0.0, 1.0], 6000), (20, 1))
    tracemalloc.start()
    lightness, peak = read(strip)[0][..., 0], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8
    left, right = np.array_split(lightness, 2, axis=1)
    assert (left.mean(), right.mean()) == pytest.approx((0, 100), abs=0.1)


def test_noise_is_one_segment():
    assert segment(np.random.default_rng(0).random((64, 64, 3))).max() == 0


def test_the_smallest_image_is_segmented():
    halves = np.indices((16, 16))[1] < 8
    assert agreement(segment(halves), halves) == 1


def test_a_very_large_image_gets_labels_of_its_own_size():
    image = np.full((4000, 6000, 3), 200, np.uint8)
    image[1000:2500, 1000:4000] = 180, 30, 30
    labels = segment(image)
    assert labels.shape == (4000, 6000)
    # It is read at 1/12.5 of its size, so a boundary may be off by two of those pixels.
    assert (labels[1025:2475, 1025:3975] == 1).all()
    labels[975:2525, 975:4025] = 0
    assert not labels.any()


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((1, 1, 3)), "at least 16 pixels a side"),
        (np.zeros((0, 50)), "at least 16 pixels a side"),
        (IMAGE.transpose(2, 0, 1), "channels last"),
        (IMAGE[None], "one image"),
        ("photo.jpg", "Pass the pixels"),
        (IMAGE.astype(float), "from 0 to 1, got"),
        (IMAGE.astype(int) - 128, "from 0 to 255, got"),
        (np.where(TRUTH, 0.5, np.nan), "got nan"),
        (IMAGE.astype(complex), "real numbers"),
        (np.ma.masked_equal(TRUTH, 1), "masked"),
    ],
)
def test_a_bad_image_is_refused(image, message):
    with pytest.raises(InputError, match=message):
        segment(image)


def test_a_bad_seed_is_refused():
    with pytest.raises(InputError, match="seed"):
        segment(IMAGE, seed=-1)


@pytest.mark.parametrize("labels", [TRUTH[1:], TRUTH / 1, TRUTH + 1, TRUTH - 1, 2 * TRUTH])
def test_labels_that_do_not_fit_are_refused(labels):
    with pytest.raises(InputError, match="labels: expected"):
        describe(IMAGE, labels)


def test_a_label_that_is_too_small_to_read_is_named():
    labels = np.zeros((1000, 1000), int)
    labels[0, 0] = 1
    with pytest.raises(InputError, match="Label 1 vanishes"):
        describe(np.ones(labels.shape), labels)


def test_fuse_tells_which_segments_are_the_same_kind_of_thing():
    orders = [np.roll(np.arange(4), site) for site in range(3)]
    scenes = [scene(side, seed=side) for side in (64, 80, 96)]
    atoms = [
        describe(image, order[truth]) for (image, truth), order in zip(scenes, orders, strict=True)
    ]
    np.testing.assert_allclose(np.sum(atoms, axis=2), 1)
    fusion = fuse(atoms, family=DirichletMultinomial(draws=500))
    kinds = [own[order].tolist() for own, order in zip(fusion.assignments, orders, strict=True)]
    assert kinds[0] == kinds[1] == kinds[2]


def test_without_scikit_image_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage", None)
    monkeypatch.delitem(sys.modules, "torch_spahm.segments")
    with pytest.raises(ImportError, match=r"torch-spahm\[segments\]"):
        importlib.import_module("torch_spahm.segments")
