"""What may differ between two runs of a cell. Everything else is compared."""

import re
from typing import Any

from pitfalls.catalogue import Chapter
from pitfalls.lookup.signatures import explains
from tools.notebooks import error_of, printed

_PATH = r'(?<![^\s"])[^\s"]*'  # anchored, or a long word would cost quadratic time

# `make refresh` applies these before it stores an output: they say only whose machine it was, and when.
SHORTENINGS = {
    _PATH + r"[/\\]ipykernel_\d+[/\\]\d+\.py": "<cell>",
    _PATH + r"[/\\](?:site|dist)-packages[/\\]": "",
    _PATH + r"[/\\]lib[/\\]python3\.\d+[/\\]": "",
    _PATH + r"[/\\]src[/\\](?=pitfalls[/\\])": "",
    r"\[([IWE])\d{3,4} \d\d:\d\d:\d\d\.\d+ ": r"[\1 ",  # the time in a C++ log line
    r"(<function [\w.<>]+ at 0x)[0-9a-f]+>": r"\1...>",
}

_LABELS = r"(?:\[[^\]\n]*\]:? )*"

# nbval applies these too, to both sides.
SANITISERS = SHORTENINGS | {
    # Since Python 3.12, a list comprehension has no frame of its own.
    rf'(?m)^({_LABELS})  File "[^"]*", line \d+, in <listcomp>\n(?:\1    .*\n)*': "",
    # Only newer Pythons show the source of the frames that start a spawned process.
    rf'(?m)^({_LABELS})(  File "<(?:string|frozen \w+)>"), line \d+(, in .*\n)(?:\1    .*\n)*': r"\1\2\3",
    # A frame keeps its file, its function and one line of source. Python versions differ in the rest.
    rf'(?m)^({_LABELS})(  File "[^"]*"), line \d+(, in .*\n\1    .*\n)(?:\1    .*\n)*': r"\1\2\3",
    # What gloo says of a rank that has died depends on whether its socket held unread data.
    r"\[\S*pair\.cc:\d+\] .*(?:(?:closed|reset) by peer|Broken pipe).*": "gloo lost a peer",
    r"\[enforce fail at \S*pair\.cc:\d+\]": "[enforce fail at pair.cc]",
    r"\[enforce fail at \S*device\.cc:\d+\]": "[enforce fail at device.cc]",
    # At exit, Python may stop a queue's thread after it has removed a semaphore and before it has said so.
    r"(?m)^.*resource_tracker: There appear to be \d+ leaked semaphore .*\n  .*\n"
    r"(?:.*resource_tracker: '/mp-\w+': \[Errno 2\] .*\n  .*\n)+": "",
    # A set of dtypes is printed in the order of their addresses.
    r"\{torch\.float32, torch\.bfloat16\}": "{torch.bfloat16, torch.float32}",
    r"port: \d+(, useIpv6)": r"port: N\1",
    r"Timed out after \d+ (seconds waiting for clients)": r"Timed out after N \1",
    r"(\bran[\s>]+for[\s>]+)\d+": r"\1N",  # the watchdog's milliseconds, which a quotation may wrap
    # The rest of an OOM depends on the card, on its other processes and on the size of cuBLAS's workspaces.
    r"(Tried to allocate [\d.]+ \w+\. GPU \d+ has a total capacity) .*": r"\1 ...",
    # torchrun's summary of a failure.
    r"(?m)^(  time +: )\d{4}-.*": r"\1T",
    r"\(pid: \d+\)": "(pid: N)",
    # `pitfalls explain` groups secondary errors by their wording, which varies as gloo's does.
    r"(?m)^(Follows:) .*\n(?: .*\n)*": r"\1 secondary errors\n",
    r"(#\d+ \S+ from \S+):\d+": r"\1",  # a frame in the watchdog's stack
    r"(collective timeout from  rank) \d+": r"\1 N",  # whichever rank signalled last
    r"(?m)^Using (\d+) (?:virtual|real) GPUs? \(.*$": r"Using \1 GPUs",
}


def apply(patterns: dict[str, str], text: str) -> str:
    for pattern, replacement in patterns.items():
        text = re.sub(pattern, replacement, text)
    return text


def _unwrapped(text: str) -> str:
    """`pitfalls explain` wraps the lines that it quotes, at other words in each release's message."""
    return re.sub(r"\n +> ", " ", text)


def agree_in_any_wording(got: list[Any], stored: list[Any], chapter: Chapter | None) -> bool:
    """Whether a cell ended as stored: with no error, or one of that type which its chapter explains.

    Another release may raise another type, if the chapter's `errors` has that type's name as an entry.
    """
    error, expected = error_of(got), error_of(stored)
    kind = (error or "").partition(":")[0]
    if kind != (expected or "").partition(":")[0] and not (expected and chapter and kind in chapter.errors):
        return False
    if ("Traceback" in printed(got)) != ("Traceback" in printed(stored)):
        return False
    if chapter and explains(chapter, _unwrapped(f"{printed(stored)}\n{expected}")):
        return explains(chapter, _unwrapped(f"{printed(got)}\n{error}"))
    return True
