import logging
import time

import msr_framework as msr


@msr.stage
def step(text: str, *, seconds: float = 0.001) -> str:
    logging.getLogger(__name__).info("a step\nof \x1b[31m%d", len(text))
    time.sleep(seconds)
    return text


@msr.stage(batch=True)
def together(text: list[str], *, seconds: float = 0.001) -> list[str]:
    time.sleep(seconds)
    return text
