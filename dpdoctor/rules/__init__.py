"""The diagnoses. Each module here that defines `RULE` is one: a pure function from a run to findings."""
