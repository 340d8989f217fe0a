"""How a sender tells that a pickled buffer will never be opened."""

import os

from cupool import _carriers


def test_the_process_id_that_a_fork_server_sends_is_not_taken_for_the_processs_end():
    class Popen:
        returncode = None

    popen = Popen()
    carrier = _carriers.NewProcess(popen)
    popen.sentinel, server = os.pipe()
    os.write(server, b"its id")
    assert carrier.claim_time() > 0
    popen.pid = os.read(popen.sentinel, 100)
    assert carrier.claim_time() > 0
    os.write(server, b"its exit code")
    assert carrier.claim_time() == 0
