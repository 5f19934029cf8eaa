import random

import pytest

from fuzz.targets import TARGETS
from ragbag.kernels.jit import IS_CHECKED


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", TARGETS)
def test_a_quick_slice(target, tmp_path, cache, tf):
    case = target(tmp_path)
    for number in range(-(-TARGETS[target] // 2) if IS_CHECKED else 10 * TARGETS[target]):
        case(random.Random(number))
