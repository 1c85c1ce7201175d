"""Every test has a working folder of its own."""

import numpy as np
import pytest
import torch

pytest.register_assert_rewrite("cli_support")

from cli_support import ConvNet, save  # noqa: E402


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def convnet():
    """Writes model.pt and images.npy, and returns the model and the images."""
    images = torch.randn(6, 3, 16, 16)
    np.save("images.npy", images.numpy())
    return save(ConvNet(), example=images[:1]), images
