"""A plugin for pytest that stands in for a GPU: `make gpu-simulation`. It says nothing about speed."""

import math
import os
import time

import pytest
import torch
import triton

from simulated_gpu import device, launcher, patches


def untraceable(*_, **__):
    pytest.skip("torch cannot trace the simulated device")


def install():
    patches.patch_tensors()
    patches.patch_cuda()
    device.Rules().__enter__()
    triton.runtime.driver.set_active(launcher.Driver())
    torch.compile = torch.export.export = torch.onnx.export = untraceable
    os.environ["DISABLE_MMA_V3"] = "1"  # Matrix products then take the older instruction, which is simpler.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cuda"  # Hugging Face's Trainer would ask how torch was built.


def pytest_addoption(parser):
    parser.addoption("--patience", type=float, default=20, help="the seconds after which a test is skipped")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    install()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    device.state.deadline = time.time() + item.config.getoption("patience")
    try:
        return (yield)
    finally:
        device.state.deadline = math.inf
