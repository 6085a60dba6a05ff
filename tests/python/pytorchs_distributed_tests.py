"""The tests that PyTorch ships for any back end, on Turnout's. It needs expecttest.

usage: python tests/python/pytorchs_distributed_tests.py [-v] [-k PATTERN]
"""

import multiprocessing
import os
import tempfile
import unittest
from importlib import import_module

from torch.testing._internal.common_distributed import DistTestCases

import turnout.distributed  # noqa: F401

folder = tempfile.TemporaryDirectory()
os.environ.update(BACKEND="turnout", WORLD_SIZE="3", TEMP_DIR=folder.name)
os.environ.update(TURNOUT_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
for feature in ("ddp", "subgroup"):
    DistTestCases.backend_feature[feature].add("turnout")
suite = import_module("torch.testing._internal.distributed.distributed_test")


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # A spawned rank would import PyTorch again for every test.
        self._start_processes(multiprocessing.get_context("fork").Process)


unittest.main()
