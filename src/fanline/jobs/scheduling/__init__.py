"""Turns the jobs' ticks into runs. It owns `jobs` and `job_runs`, whose rules are in SQL."""
