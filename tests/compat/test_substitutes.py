"""What is supplied for a missing package or name never builds another model in silence."""

import numpy as np
import pytest
import torch

from torchferry.compat import moved_names
from torchferry.compat.stubs import StandIn
from torchferry.core.errors import UsageError


def stand_in(name, warnings):
    return StandIn(name, name, lambda _: None, warnings.append)


def test_a_setting_from_a_missing_package_cannot_be_compared():
    config = stand_in("easydict", []).EasyDict({"activation": "relu"})
    with pytest.raises(UsageError, match="easydict"):
        _ = config.activation == "relu"
    with pytest.raises(UsageError, match="easydict"):
        _ = config.activation not in ("relu", "gelu")


def test_a_missing_function_that_is_given_an_array_is_a_warning():
    warnings = []
    stand_in("cv2", warnings).circle(np.zeros((8, 8)), (4, 4), 2, 1)
    assert "cv2.circle" in warnings[0]


def test_the_fifth_argument_of_the_old_conv_bn_relu_is_groups():
    layer = moved_names.lookup("torchvision.models.mobilenet", "ConvBNReLU")(4, 4, 1, 1, 2)
    assert layer[0].groups == 2
    assert layer(torch.ones(1, 4, 5, 5)).shape == (1, 4, 5, 5)
