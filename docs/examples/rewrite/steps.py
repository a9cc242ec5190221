"""A draft in which the critique finds nothing is left as it is."""

import msr_framework as msr


@msr.stage(pure=True)
def finds_fault(critique: str) -> bool:
    return not critique.strip().casefold().startswith("no faults")
