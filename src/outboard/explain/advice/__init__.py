"""Remedies for particular programs and cases. For one cause, the more particular comes first."""

from outboard.explain.advice import builds, jobs, memory, packages

ADVICE = (*memory.ADVICE, *builds.ADVICE, *packages.ADVICE, *jobs.ADVICE)
