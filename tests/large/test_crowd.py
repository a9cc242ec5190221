"""`msr serve` among 200 clients that upload long recordings, stall or stop reading.

tests/benchmarks/crowd.py times the same.
"""

import asyncio
import sys

import pytest
from benchmarks import clips, crowd

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"), pytest.mark.timeout(1200)]


@pytest.mark.parametrize("transcriber", ["listener", "voice-chat"])
def test_a_crowd_leaves_the_server_within_its_bound_and_short_chats_answered(transcriber):
    files = crowd.recordings(clips.speak(clips.QUESTION))
    with crowd.serving() as server:
        found = asyncio.run(crowd.measure(server, transcriber, files, seconds=40))
        assert "Traceback" not in server.log.read_text()
    assert found["faults"] == []
    assert all(status == 200 and "Paris" in answer for _, status, answer in found["crowded"])
    assert found["statuses"][429] and found["statuses"].keys() <= {200, 429}
    assert all(0 < found["held"][kind] <= size for kind, size in crowd.ROOMS.items())
    assert found["held"]["media"] > crowd.ROOMS["media"] / 2 and found["grown"] < crowd.BOUND
