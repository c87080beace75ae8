"""The conformance suite of `oarlock backend test`. docs/conformance.md describes it."""
