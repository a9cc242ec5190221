"""The two public ways to run a topology: a long-lived engine, or one static cohort at a time."""
