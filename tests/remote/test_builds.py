import pytest

from outboard.diagnose.doctor.frameworks import runs_on
from outboard.errors import CannotDeploy
from outboard.remote.builds import choose_build


@pytest.mark.parametrize(
    ("release", "driver", "cards", "tag"),
    [
        ("2.14", "580.65.06", [90], "cu130"),
        ("2.16", "580.65.06", [90], "cu132"),
        ("3.0", "590.44", [90], "cu132"),
        ("2.13", "590.44", [120], "cu130"),
        ("2.13", "580.65.06", [70], "cu126"),  # CUDA 13 has dropped Volta.
        ("2.13", "580.65.06", [61, 86], "cu126"),
        ("2.13", "580.65.06", [61, 120], "cu130"),
        ("2.12", "535.104.05", [80], "cu126"),
        ("2.11", "570.86", [120], "cu128"),
        ("2.13", "550.54", [], "cu126"),
    ],
)
def test_the_build_fits_the_driver_and_the_cards(release, driver, cards, tag):
    assert choose_build(release, driver, cards).tag == tag


@pytest.mark.parametrize(
    ("release", "driver", "cards", "words"),
    [
        ("2.13", "570.86", [120], "needs 580 or later"),
        ("2.13", "515.43", [80], "needs 525 or later"),
        ("2.13", "470.57", [37], "capability 3.7"),
        ("2.16", "550.54", [80], r"needs 580 or later. Ask its admin.*'torch==2.14.\*'"),
        ("2.17", "580.65", [70], r"capability 7.0.*Use a newer GPU.*'torch==2.14.\*'"),
        ("2.13", "570.86", [120], r"'torch==2.11.\*'"),
        ("2.16", "515.43", [80], r"or later. Ask its administrator to update the driver.$"),
        ("2.9", "580.65", [90], "has torch 2.9"),
    ],
)
def test_no_build_is_an_error_that_says_why(release, driver, cards, words):
    with pytest.raises(CannotDeploy, match=words):
        choose_build(release, driver, cards)


def test_an_arm_host_has_builds_of_its_own():
    assert choose_build("2.14", "580.65", [90], "aarch64").tag == "cu130"
    assert choose_build("2.14", "595.1", [87], "aarch64").tag == "cu132"
    for cards, machine in (([87], "aarch64"), ([75], "aarch64"), ([70], "ppc64le")):
        with pytest.raises(CannotDeploy, match=machine):
            choose_build("2.13", "580.65", cards, machine)
    assert not runs_on(["sm_80"], 87, "12.6") and runs_on(["sm_80"], 87, "13.2")
