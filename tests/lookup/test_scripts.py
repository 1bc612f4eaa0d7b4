"""Python sees through a log's disguise, and the page's scripts give Python's answers.

Both need Python's answers to the same thousands of logs, so they share a file and a cache.
"""

import functools
import gzip
import json

import pytest

from pitfalls.catalogue import chapters
from pitfalls.lookup import rules
from pitfalls.lookup.answers import investigate
from tests.lookup.deaths import DEATHS, PREFIXES, dressed, long_log
from tests.lookup.faults import FAULTS
from tests.lookup.logs import (
    CASES,
    CUT_GZIP,
    DISGUISES,
    JOBS,
    NOT_TEXT,
    OUT_OF_MEMORY,
    PREFIX,
    messages_of_the_book,
)
from tests.quick import in_shares

EXAMINED = rules("logs")["examined"]


@functools.cache  # gzip writes the time
def disguised(disguise, text):
    return DISGUISES[disguise](text)


@functools.cache
def in_python(text):
    try:
        account, answers = investigate([("", text)])
    except ValueError as error:
        return str(error)
    return json.loads(json.dumps({"account": account, "answers": answers}, default=vars))


def ids(text):
    return [answer["id"] for answer in in_python(text)["answers"]]


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_disguised_log_gets_the_clean_logs_answer(disguise):
    logs = [text for kind, text, _ in CASES if kind == "error"]
    # An error that no chapter explains may be ranked by its words, which a line break can cut in two.
    guessed = [text for kind, text, right in CASES if kind == "error" and not right and ids(text)]
    # The ranks' calls are compared only where each watchdog's line is whole.
    compared = [log for log in logs if " at " in disguise and "SeqNum" in log and ids(log)[0] in EXAMINED]
    for log in (log for log in logs if log not in guessed + compared):
        # From one line alone no prefix can be learned, so it counts among the words that rank the runners-up.
        count = 3 if "\n" in log or "Error" in log else 1
        assert ids(disguised(disguise, log))[:count] == ids(log)[:count], log
    assert not any(each["sure"] for log in guessed for each in in_python(disguised(disguise, log))["answers"])


@pytest.mark.parametrize("share", in_shares(5))
def test_the_page_agrees_with_python(scripts, share):
    texts = [text for _, text, _ in CASES]
    texts += [disguised(name, text) for kind, text, _ in CASES if kind == "error" for name in DISGUISES]
    texts += [log for log, _ in JOBS.values()] + [text for _, text, _ in messages_of_the_book()]
    texts += [*NOT_TEXT.values(), CUT_GZIP, " ", "constructor __proto__ hangs", "Address already in use"]
    texts += [chapter.symptom or chapter.summary for chapter in chapters().values()]
    texts += [dressed(death.lines, prefix) for death in DEATHS.values() for prefix in PREFIXES]
    texts += [dressed(fault.lines, prefix) for fault in FAULTS.values() for prefix in PREFIXES]
    texts += [message for message, _ in OUT_OF_MEMORY.values()]
    texts += [long_log(64, culprit=7)]
    halves = [PREFIX[:60].encode(), PREFIX[60:].encode()]
    false_header = gzip.compress(b"\x1f\x8b\x08\x00\n", compresslevel=0)
    texts += [b"".join(map(gzip.compress, halves)), false_header + gzip.compress(PREFIX.encode())]
    texts = texts[share]
    script = """async json => JSON.stringify(await Promise.all(JSON.parse(json).map(
        each => lookup.investigate(each.map ? new Uint8Array(each) : each).catch(e => e.message))))"""
    shown = json.loads(scripts.evaluate(script, json.dumps(texts, default=list)))
    for text, answers in zip(texts, shown, strict=True):
        assert answers == in_python(text), text[:2000]
