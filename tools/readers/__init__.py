"""Does what a reader does: pastes a chapter's "In short" into its broken program, and answers wrongly.

What to try is in `tests/chapters/<part>/<id>.toml`, whose keys are the fields of `trials.Trials`.
"""
