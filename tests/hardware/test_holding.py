"""The tests of records can fail: a rehearsal's record holds, and does not once it is tampered with."""

import json
import pickle
from dataclasses import replace

import pytest

from tests.hardware import holding, test_records
from tests.hardware.holding import HOLDERS, Known
from tools.one_gpu import answers
from tools.one_gpu.cases import Answer, Case, Run
from tools.one_gpu.session import Session
from tools.one_gpu.stages import STAGES

SETTING = ["2026-01-01", "abc", "3.11.0", "2.13.0", None, "Linux"]
PROBE, INCIDENT = "allocator: the small pool grows by 2 MiB", "a sample raises"
# In place of the script for Transformers, whose import would double the cost.
TRAIN = """
import torch
weights = torch.ones(2**20, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weights], 0.1, momentum=0.9)
for _ in range(3):
    (weights * 2).exp().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def case_of(stage, name, **changes):
    case = next(case for case in STAGES[stage].cases(virtual=True) if name in case.name)
    return Case(name, case.program | changes)


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    """A function from a stage to its record, which has been through a file. Each is made once."""
    folder, made = tmp_path_factory.mktemp("records"), {}
    cases = {
        "probes": case_of("probes", PROBE),
        "operators": case_of("operators", "share 01", names=["mv", "nonzero"]),
        "peaks": case_of("peaks", "gpt2", shared=TRAIN, ranks=1, imports=[], trace=True),
        "incidents": case_of("incidents", INCIDENT),
    }

    def record_of(stage):
        if stage not in made:
            session = Session(
                {stage: [cases[stage]]}, answers.Answers(*SETTING, []), Run(True), lambda _: None
            )
            session.proceed()
            assert not session.accidents and not session.entry(stage, cases[stage]).failure
            made[stage] = answers.read(answers.write(folder, session.record))
        return made[stage]

    return record_of


def hold(kind, record, ours=None):
    """The complaints, and the library's answers."""
    entries = HOLDERS[kind].entries(record)
    ours = ours or HOLDERS[kind].ours(record, entries)
    return holding.complaints(
        "a.json", holding.names(kind, record), holding.compared(kind, entries, ours), []
    ), ours


def tampered(record, **changes):
    ((stage, entries),) = record.stages.items()
    ((name, entry),) = entries.items()
    fields = {
        key: getattr(entry, key) | value if isinstance(value, dict) else value
        for key, value in changes.items()
    }
    return replace(record, stages={stage: {name: replace(entry, **fields)}})


def test_a_probes_answer(rehearsal):
    complaints, ours = hold("probes", record := rehearsal("probes"))
    assert complaints == [] and ours[PROBE].startswith("([2, 2, 2, 4")
    (complaint,), _ = hold("probes", tampered(record, values={"outcome": "[2, 2, 4]"}), ours)
    assert PROBE in complaint and "recorded: [2, 2, 4]" in complaint
    (complaint,), _ = hold("probes", tampered(record, values={"outcome": "(it hung)"}), {PROBE: "(it hung)"})
    assert "gave no answer" in complaint


@pytest.mark.slow
def test_an_operators_answers(rehearsal, monkeypatch):
    ask, asked = holding.operators.ask, {}

    def ask_once(program, run, folder):  # a second import of PyTorch's samples would take seconds
        key = json.dumps(program, sort_keys=True)
        return asked.get(key) or asked.setdefault(key, ask(program, run, folder))

    monkeypatch.setattr(holding.operators, "ask", ask_once)
    complaints, ours = hold("operators", record := rehearsal("operators"))
    assert complaints == [] and (ours["nonzero: waiting"], ours["mv: waiting"]) == ("waits", "does not wait")
    recorded = record.stages["operators"]["share 01"].values["mv"]
    for question, text in {
        "autocast of float32": "float32 on cuda:0",
        "int64": "int64 on cuda:0",
        "tensor 1 on the CPU": "RuntimeError: Expected all tensors to be elsewhere",
        "waiting": "waits",
    }.items():
        (complaint,), _ = hold(
            "operators", tampered(record, values={"mv": recorded | {question: text}}), ours
        )
        assert complaint.startswith(f"operators: mv: {question}\n")


@pytest.mark.slow
def test_peaks_within_the_stated_error_of_fit(rehearsal):
    complaints, ours = hold("peaks", record := rehearsal("peaks"))
    assert complaints == []
    for counter, inside, outside in [("allocated", 1.02, 1.04), ("reserved", 0.96, 0.94)]:
        peak = ours[f"gpt2: {counter}"]
        assert hold("peaks", tampered(record, values={counter: peak * inside}), ours)[0] == []
        (complaint,), _ = hold("peaks", tampered(record, values={counter: peak * outside}), ours)
        assert counter in complaint
    (complaint,), _ = hold("peaks", tampered(record, values={"out_of_memory": "CUDA out of memory"}), ours)
    assert "fit says: True" in complaint


def test_the_allocators_trace(rehearsal):
    record = rehearsal("peaks")
    assert hold("traces", record)[0] == []
    snapshot = pickle.loads(record.stages["peaks"]["gpt2"].files()["snapshot.pickle"])
    next(each for each in snapshot["device_traces"][0] if each["action"] == "segment_alloc")["size"] *= 2
    (complaint,), _ = hold(
        "traces", tampered(record, packed=answers.pack({"snapshot.pickle": pickle.dumps(snapshot)}))
    )
    assert "has_same_segments=False" in complaint


@pytest.mark.slow
def test_explain_names_the_planted_culprit_and_chapter(rehearsal):
    record = rehearsal("incidents")
    assert hold("incidents", record)[0] == []
    for changes in (
        {"program": {"culprit": 0}},
        {"program": {"chapters": ["duplicate-gpu"]}},
        {"program": {"chapters": []}},
        {"packed": answers.pack({"node-0.log": b"epoch 0 done\n"})},
    ):
        (complaint,), _ = hold("incidents", tampered(record, **changes))
        assert INCIDENT in complaint


def test_what_check_said_on_hardware(monkeypatch):
    def said(ranks):
        return Answer({"status": 1, "report": {"findings": [{"id": "uneven-inputs", "ranks": ranks}]}})

    monkeypatch.setattr(holding.check, "ask", lambda *_: said([1]))
    for ranks, count in ([1], 0), ([0], 1):
        entry = answers.Entry.of(Case("a", {}), said(ranks), "abc")
        assert len(hold("check", answers.Answers(*SETTING, [], stages={"check": {"a": entry}}))[0]) == count


@pytest.mark.parametrize(
    "results, known, words",
    [
        ({"a: 1": "x", "a: 2": ""}, [], ["a: 1"]),
        ({"a: 1": "x", "a: 2": ""}, [Known("a: *", "why")], []),
        ({"a: 1": "", "a: 2": ""}, [Known("a: *", "why")], ["no longer differs"]),
        ({"a: 1": ""}, [Known("a: *", "why")], []),  # the one that differs may be outside the sample
        ({"a: 1": ""}, [Known("a: 1", "why", varies=True)], []),
        ({"a: 1": "x"}, [Known("a: 1", "why", record="*A100*")], ["a: 1"]),
        ({"a: 1": "x"}, [Known("a: 1", "why", torch="1.*")], ["a: 1"]),
        ({}, [], ["Nothing could be compared"]),
    ],
)
def test_the_list_excuses_only_what_it_names_and_goes_stale(results, known, words):
    found = holding.complaints("H100.json", ["a: 1", "a: 2"], results, known)
    assert len(found) == len(words) and all(word in text for word, text in zip(words, found))


def test_a_listed_difference_needs_a_reason_and_a_recorded_case(rehearsal):
    known = [Known("probes: allocator: *", "why"), Known("probes: gone", "why")]
    assert holding.unused({"a.json": rehearsal("probes")}, known) == ["probes: gone"]
    assert len(holding.unused({}, known)) == 2
    with pytest.raises(ValueError, match="no reason"):
        Known("a", " ")


@pytest.mark.slow
def test_the_test_itself_skips_without_a_record_and_fails_with_a_wrong_one(rehearsal, monkeypatch):
    monkeypatch.setattr(holding, "known_differences", list)
    monkeypatch.setattr(test_records, "RECORDS", {})
    with pytest.raises(pytest.skip.Exception, match="no answers from a real GPU"):
        test_records.test_the_library_agrees_with_hardware("none", "incidents")
    monkeypatch.setattr(
        test_records, "RECORDS", {"a": tampered(rehearsal("incidents"), program={"culprit": 0})}
    )
    with pytest.raises(pytest.fail.Exception, match="rank 0, and got first-failure"):
        test_records.test_the_library_agrees_with_hardware("a", "incidents")
    with pytest.raises(pytest.skip.Exception, match="no answers for this"):
        test_records.test_the_library_agrees_with_hardware("a", "peaks")


def test_a_rehearsal_is_never_taken_for_hardware(rehearsal, tmp_path):
    path = answers.write(tmp_path, rehearsal("probes"))
    assert list(answers.load(tmp_path)) == [path.name] and answers.from_hardware(tmp_path) == {}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"real_gpus": ["Virtual GPU"]}))
    with pytest.raises(ValueError, match="lists a virtual GPU"):
        answers.from_hardware(tmp_path)
