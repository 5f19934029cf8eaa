import random

import pytest

from fuzz.targets import TARGETS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", TARGETS)
def test_a_quick_slice(target, tmp_path, cache, tf):
    case = target(tmp_path)
    for number in range(10 * TARGETS[target]):
        case(random.Random(number))
