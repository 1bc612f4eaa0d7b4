"""Runs the chosen cases, stage by stage, and keeps their answers safe as they come."""

import math
import re
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace

from tools.one_gpu import privacy
from tools.one_gpu.answers import Answers, Entry
from tools.one_gpu.cases import Case, Run
from tools.one_gpu.stages import STAGES
from tools.parity import Program, sides

# NCCL does not promise that two ranks can share a GPU, so that is tried first.
SHARING = Program(
    "two ranks share the GPU",
    gpus=1,
    source='start_nccl()\nx = ones("cuda")\ndist.all_reduce(x)\nx.tolist(), torch.cuda.nccl.version()',
    expected="([2.0, 2.0], (…))",
    ranks=2,
)
_SAVE_SECONDS = 5

Plan = dict[str, list[Case]]  # by stage


def plan(stages: list[str], words: list[str], part: int, parts: int, virtual: bool) -> Plan:
    """The cases with one of the words in their name, if any are given. Those that can run are dealt out."""
    chosen = {}
    for stage in (stage for stage in STAGES if stage in stages):
        cases = STAGES[stage].cases(virtual)
        named = [case for case in cases if not words or any(word in case.name for word in words)]
        share = [case for case in named if not case.obstacle][part - 1 :: parts]
        chosen[stage] = share + [case for case in named if case.obstacle]
    return {stage: cases for stage, cases in chosen.items() if cases}


@dataclass
class Session:
    plan: Plan
    record: Answers  # it may begin with the answers of an earlier run, which are not asked for again
    run: Run
    save: Callable[["Session"], object]
    accidents: dict[str, dict[str, str]] = field(default_factory=dict)  # that are no one case's
    _saved_at: float = 0

    def entry(self, stage: str, case: Case) -> Entry | None:
        """None if there is no answer, or only one to another program of that name."""
        entry = self.record.stages.get(stage, {}).get(case.name)
        return entry if entry and entry.program == case.program else None

    def waiting(self, stage: str) -> list[Case]:
        return [case for case in self.plan[stage] if not case.obstacle and not self.entry(stage, case)]

    def left_out(self, stage: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for case in (case for case in self.plan[stage] if case.obstacle):
            found.setdefault(case.obstacle, []).append(case.name)
        return found

    def _try_sharing(self) -> None:
        print("Can two ranks share the GPU?", end=" ", flush=True)
        try:
            probe = sides.run([SHARING], 1, virtual=False, deadline=self.run.deadline).get(SHARING.name)
        except ChildProcessError as error:  # the cases of one rank are still worth having
            probe = sides.Outcome(str(error), log="")
        if probe and SHARING.is_expected(probe.text):
            self.record.nccl = ".".join(re.findall(r"\d+", probe.text.rpartition("(")[2]))
        elif probe:
            self.accidents[SHARING.name] = privacy.of_data({"outcome": probe.text, "log": probe.log})

    def _advance(self, stage: str, seconds: float) -> None:
        began, spent = time.time(), self.record.seconds.get(stage, 0)
        run = replace(self.run, last_start=began + seconds - spent)
        cases = [
            case for case in self.waiting(stage) if case.ranks == 1 or SHARING.name not in self.accidents
        ]
        if not cases or not run.may_start() or stage in self.accidents:
            return
        print(f"{stage}: {len(cases)} to run", flush=True)
        try:
            with closing(STAGES[stage].measure(cases, run)) as results:
                for case, answer in results:
                    self.record.stages.setdefault(stage, {})[case.name] = Entry.of(
                        case, answer, self.record.commit
                    )
                    self.record.seconds[stage] = round(spent + time.time() - began, 1)
                    print(f"  {'✗' if answer.failure else '·'} {case.name}", flush=True)
                    if time.time() > self._saved_at + _SAVE_SECONDS:
                        self.save(self)
                        self._saved_at = time.time()
        except Exception:  # the other stages are still worth having
            self.accidents[stage] = {"error": privacy.of_text(traceback.format_exc())}
        finally:
            self.record.seconds[stage] = round(spent + time.time() - began, 1)
            self.save(self)

    def proceed(self) -> None:
        """Each stage gets its ration, in which earlier runs' time counts. Then each gets all it needs."""
        if not self.run.virtual and any(
            case.ranks > 1 for stage in self.plan for case in self.waiting(stage)
        ):
            self._try_sharing()
        if len(self.plan) > 1:
            for stage in self.plan:
                self._advance(stage, STAGES[stage].SECONDS)
        for stage in self.plan:
            self._advance(stage, math.inf)
