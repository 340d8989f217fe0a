"""What plant_faults.py counts as a catch, with shell commands for tests."""

import unittest
from unittest import mock

import plant_faults
from plant_faults import SWITCH, Test, passes_without_a_fault, try_fault


def catches(script):
    with mock.patch.object(plant_faults, "GRACE", 1):
        return try_fault(
            {"name": script}, 7, [Test("a test", ["sh", "-c", script])], confirm=True, every_test=False
        )


class Verdicts(unittest.TestCase):
    def test_a_test_that_fails_only_with_the_fault_catches_it(self):
        assert catches(f"test ${SWITCH} != 7")

    def test_a_test_that_passes_or_skips_does_not(self):
        assert not catches("true")
        assert not catches(f"test ${SWITCH} != 7 || exit 4")

    def test_a_test_that_runs_out_of_time_does_not(self):
        assert not catches(f"test ${SWITCH} != 7 || exec sleep 60")

    def test_a_test_that_always_fails_does_not_and_is_found_at_the_start(self):
        assert not catches("false")
        assert not passes_without_a_fault(Test("a test", ["false"]))


if __name__ == "__main__":
    unittest.main()
