"""Makes the same stock calls on PyTorch's own server and on the one at `PORT`."""

import sys
from datetime import timedelta

from torch.distributed import TCPStore

SOON = timedelta(milliseconds=50)
CALLS = [
    ("set", "k", b"\0\xff"),
    ("get", "k"),
    ("set", "empty", ""),
    ("get", "empty"),
    ("add", "n", -5),
    ("get", "n"),
    ("compare_set", "c", "old", "new"),
    ("compare_set", "c", "", "first"),
    ("compare_set", "c", "other", "second"),
    ("append", "k", "more"),
    ("multi_set", ["a", "b"], ["1", "x" * 3_000_000]),
    ("multi_get", ["b", "k", "a"]),
    ("check", ["a", "absent"]),
    ("wait", ["a", "absent"], SOON),
    ("wait", ["a", "b"]),
    ("delete_key", "a"),
    ("delete_key", "a"),
    ("num_keys",),
    ("list_keys",),
    ("queue_push", "q", "item"),
    ("queue_len", "q"),
    ("queue_pop", "q"),
    ("queue_pop", "q", False),
    ("barrier", "alone", 1),
    ("barrier", "pair", 2, SOON),
    ("add", "pair", 0),
]


def answers(store):
    for method, *arguments in CALLS:
        if not hasattr(store, method):  # An older PyTorch.
            continue
        try:
            answer = getattr(store, method)(*arguments)
        except RuntimeError as error:
            answer = type(error)
        yield method, sorted(answer) if method == "list_keys" else answer


own = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
ours = TCPStore("127.0.0.1", int(sys.argv[1]))
for expected, actual in zip(answers(own), answers(ours), strict=True):
    assert expected == actual, f"{expected!r:.200} != {actual!r:.200}"
print("same answers")
