"""The two ways in: one static cohort at a time, or a long-lived engine."""
