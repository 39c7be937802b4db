"""Hundreds of real models in little memory: ensembles, which need no process of their own."""

from tests.loading.rig import pipeline
from tests.support.repository import puppet

STEPS = [f"step_{n}" for n in range(4)]


def many_models(count):
    ensembles = {
        f"model_{n:03}": pipeline(STEPS[n % len(STEPS)]) for n in range(count - len(STEPS))
    }
    return ensembles | dict.fromkeys(STEPS, puppet())
