"""Who hears a command's events."""

import threading
from concurrent.futures import ThreadPoolExecutor

from orchestrator import events


def test_two_commands_in_two_threads_do_not_hear_each_other(terminal):
    both = threading.Barrier(2, timeout=60)

    def command(name):
        with events.gathering_warnings() as warnings:
            both.wait()
            events.warn(name)
            both.wait()
        return warnings

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(command, "ab")) == [["a"], ["b"]]
    assert terminal.warnings == []


def test_a_bound_thread_is_heard_by_those_who_listened_when_it_was_bound(terminal):
    warn = events.bound(events.warn)
    with events.muted() as within, ThreadPoolExecutor(1) as threads:
        events.warn("muted")
        threads.submit(warn, "bound").result()
    assert (within, terminal.warnings) == (["muted"], ["bound"])


def test_only_those_outside_hear_the_reworded_text():
    outside, inside = [], []
    with events.listening(outside.append), events.reworded(str.upper):
        with events.listening(inside.append):
            events.say("a", "faint")
        events.warn("b")
        events.emit("no text")
    assert inside == [events.Said("a", "faint")]
    assert outside == [events.Said("A", "faint"), events.Warned("B"), "no text"]
