"""Layers whose weights were equal when PyTorch exported them stay separate."""

import copy

import pytest
import torch
from test_training import loaded


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_equal_weights_are_separate_parameters_and_shared_ones_are_not():
    conv = torch.nn.Conv2d(3, 3, 1)
    module = torch.nn.Sequential(conv, copy.deepcopy(conv), conv)
    assert dict(loaded(module).named_parameters()).keys() == dict(module.named_parameters()).keys()
