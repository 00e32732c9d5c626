"""report.html: one file that shows a run, a sweep, or runs side by side."""
