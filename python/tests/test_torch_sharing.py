"""CUDA tensors through `torch.multiprocessing`. The scenarios are in sharing.py."""

import os
import pathlib
import subprocess
import sys

import pytest

from children import SECONDS_ALLOWED

pytestmark = pytest.mark.gpu("torch")


def run(scenario, *backends, **environment):
    command = [sys.executable, pathlib.Path(__file__).with_name("sharing.py"), scenario, *backends]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    ended = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=SECONDS_ALLOWED - 5
    )
    assert (ended.returncode, ended.stdout) == (0, "done\n"), ended.stderr


@pytest.mark.parametrize("receiver", ["native", "cupool"])
@pytest.mark.parametrize("sender", ["native", "cupool"])
def test_tensors_of_every_kind_are_shared_and_come_back(sender, receiver):
    run("share_everything", sender, receiver)


@pytest.mark.parametrize(
    ("sender", "receiver"), [("native", "native"), ("cupool", "native"), ("cupool", "cupool")]
)
def test_sharing_needs_no_privileges_and_few_descriptors(sender, receiver):
    run("share_without_privileges", sender, receiver)


@pytest.mark.parametrize("receiver", ["native", "cupool"])
def test_a_tensor_that_cannot_be_shared_raises_an_error_in_the_receiver(receiver):
    run("fail_to_share", "cupool", receiver, CUPOOL_BACKING="driver_pool")


@pytest.mark.parametrize("receiver", ["native", "cupool"])
def test_a_tensor_whose_sender_has_ended_raises_an_error_in_the_receiver(receiver):
    run("outlive_the_sender", "cupool", receiver)


def test_a_sleep_waits_for_receivers_to_let_go_and_overflow_can_be_shared():
    run("share_beyond_the_card", "cupool", "native")


def test_tensors_on_plain_allocations_are_shared_too():
    run("share_without_privileges", "cupool", "native", CUPOOL_BACKING="plain")
