"""For tests on Ray: asking the toy `whoami` which process serves, and looking at Ray's processes."""

import contextlib
import ipaddress
import time
from concurrent.futures import ThreadPoolExecutor

import psutil


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)


def ask(served, prompt, **options):
    messages = [{"role": "user", "content": str(prompt)}]
    return served.client.chat.completions.create(model="whoami", messages=messages, **options)


def words(stream):
    return (word for chunk in stream for word in (chunk.choices[0].delta.content or "").split())


def begin(served, count):
    """The rest of a reply that has begun, and the process that serves it."""
    reply = words(ask(served, count, stream=True))
    return reply, int(next(reply))


def rest(reply):
    return len(list(reply))


def serving(served):
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: ask(served, 3).choices[0].message.content, range(8))
        return {int(reply.split()[0]) for reply in replies}


def two_replicas(served):
    return eventually(lambda: len(pids := serving(served)) == 2 and pids)


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def assert_confined(process):
    """It and all that it started use only loopback, and none of them gathers usage statistics."""
    addresses, commands = [], []
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            commands += member.cmdline()
            addresses += [
                end.ip for link in member.net_connections() for end in (link.laddr, link.raddr) if end
            ]
    assert len(addresses) > 10
    assert [ip for ip in addresses if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback] == []
    assert [word for word in commands if word.endswith("dashboard.py") or "UsageStats" in word] == []
