import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.helpers import eventually
from tuner.backends.processes import child_process


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a parent's death")
def test_a_child_ends_even_when_its_keeper_is_killed():
    with child_process(["sh", "-c", "echo $$; exec sleep 600"], stdout=subprocess.PIPE) as keeper:
        child = psutil.Process(int(keeper.stdout.readline()))
        keeper.kill()

    def ended():
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    assert eventually(ended, 10)
