"""What must hold of a chapter's "In short" and its trials, before anything runs."""

import ast
import re
import subprocess
import textwrap
from collections.abc import Iterator
from typing import Any

from tools import notebooks, proofs
from tools.readers.blocks import Block, blocks_of, paragraphs_in
from tools.readers.trials import Trials, broken_program

FEWEST_WRONG_ANSWERS = 2
# Every training script has these, so a block need not import them.
USUAL_IMPORTS = {"torch", "nn", "F", "dist", "DDP", "os", "DataLoader"}


def problems(notebook: Any, trials: Trials, is_pitfall: bool) -> Iterator[str]:
    blocks = blocks_of(notebook)
    if is_pitfall and not blocks:
        yield '"In short" has no block to paste'
    if is_pitfall and any(paste.no_fault for paste in trials.paste):
        yield "`no_fault` is for foundations: a pitfall's block must cure a broken program"
    pasted = {each for paste in trials.paste for put in paste.put for each in paragraphs_in(blocks, put.part)}
    for index, block in enumerate(blocks):
        for number in range(len(block.paragraphs)):
            if (index, number) not in pasted:
                yield f'part {index + 1}.{number + 1} of "In short" is pasted by no trial in tests/chapters'
        for problem in _block_problems(block, notebook):
            yield f'block {index + 1} of "In short" {problem}'
    for paste in trials.paste:
        if not re.search(r"\bassert", paste.proof):
            yield "a paste's proof asserts nothing"
    if notebooks.code_cells(notebook, "exercise") and len(trials.wrong) < FEWEST_WRONG_ANSWERS:
        yield f"the exercise needs at least {FEWEST_WRONG_ANSWERS} wrong answers in tests/chapters"


def _block_problems(block: Block, notebook: Any) -> Iterator[str]:
    if block.language == "bash":
        result = subprocess.run(["bash", "-n"], input=block.text, capture_output=True, text=True)
        if result.returncode:
            yield f"is not valid shell: {result.stderr}"
        return
    try:
        tree = ast.parse(textwrap.dedent(block.copied))
    except SyntaxError as error:
        yield f"copies as invalid Python: {error}"
        return
    trees = [proofs.parse(cell.source) for cell in notebooks.code_cells(notebook)]
    known = USUAL_IMPORTS.union(_imported(tree), *map(_used, trees[1 : len(broken_program(notebook))]))
    if missing := (_used(tree) & {name for each in trees for name in _imported(each)}) - known:
        yield f"must import {', '.join(sorted(missing))}: the broken program does not use that"


def _imported(tree: ast.AST) -> set[str]:
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    return {(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names}


def _used(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
