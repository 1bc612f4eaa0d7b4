"""What may differ between releases when outputs are compared in any wording."""

from nbformat.v4 import new_output

from pitfalls.catalogue import Chapter
from tools.outputs import agree_in_any_wording


def raised(kind):
    return [new_output("error", ename=kind, evalue="bad shape", traceback=[])]


def test_another_type_of_error_must_be_listed_by_the_chapter():
    chapter = Chapter("id", "part", "title", errors=["OldError", "bad shape"])
    assert agree_in_any_wording(raised("OldError"), raised("NewError"), chapter)
    assert not agree_in_any_wording(raised("OtherError"), raised("NewError"), chapter)
    assert not agree_in_any_wording(raised("OldError"), [], chapter)
    assert not agree_in_any_wording([], raised("NewError"), chapter)


def test_a_quoted_message_counts_wherever_it_is_wrapped():
    def shown(text):
        return [new_output("stream", name="stdout", text=text)]

    chapter, stored = Chapter("id", "part", "title", errors=["bad shape"]), shown("  > a bad shape")
    assert agree_in_any_wording(shown("  > a very bad\n  > shape"), stored, chapter)
    assert not agree_in_any_wording(shown("  > a very bad\n  > size"), stored, chapter)
