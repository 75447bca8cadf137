import os
import threading

import pytest

from retry_policy._runtime import forks


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_waits_for_the_lock_and_leaves_it_free_on_both_sides():
    story, holding, forking = [], threading.Event(), threading.Event()
    locks = forks.lock(before_fork=forking.set), forks.lock(before_fork=lambda: story.append("fork"))

    def hold():
        with locks[1]:
            holding.set(), forking.wait(60), story.append("work")

    (thread := threading.Thread(target=hold)).start()
    holding.wait(60)
    child = os.fork()
    are_free = all(repr(lock).startswith("<unlocked") for lock in locks)
    if child == 0:
        os._exit(0 if are_free else 1)
    thread.join()
    assert (story, are_free, os.waitpid(child, 0)[1]) == (["work", "fork"], True, 0)
